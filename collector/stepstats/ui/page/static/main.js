// A saved page holds its contents. A live page asks its daemon for them.

const savedContents = JSON.parse(find("#data").textContent);
if (savedContents) new Sections().show(savedContents);
else new LiveRun(new Sections());
