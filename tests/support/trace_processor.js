// Runs Perfetto's trace processor, as built for a web worker: requests from standard input, replies to standard output.
const fs = require("fs"), path = require("path"), vm = require("vm");
const [folder, exit] = [process.argv[2], process.exit.bind(process)];
const requests = new Uint8Array(fs.readFileSync(0)), replies = [], stdout = process.stdout;

globalThis.self = globalThis;
globalThis.WorkerGlobalScope = class {};
globalThis.location = { href: "file:///" };
globalThis.XMLHttpRequest = class {
  open(method, name) { this.name = path.basename(name); }
  send() { this.response = fs.readFileSync(path.join(folder, this.name)); }
};
console.log = console.error;
globalThis.process = undefined; // The bundle refuses to run under Node.
vm.runInThisContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"));

setTimeout(() => {
  const port = { postMessage: (reply) => replies.push(reply) };
  self.onmessage({ data: port });
  port.onmessage({ data: requests });
  stdout.write(Buffer.concat(replies), () => exit(0));
});
