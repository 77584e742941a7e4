// Makes and updates elements. Text from a run goes in only as text nodes, or through a canvas's fillText.

const find = (selector, within = document) => within.querySelector(selector);

// Children are elements, strings or lists of those. A child that is false or null is left out.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

// Gives `holder` these children. The elements that it has are kept where they can be, and with them the focus.
function render(holder, ...children) {
  updateChildren(holder, element("div", {}, ...children));
}

function updateChildren(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (child.nodeType !== Node.TEXT_NODE) updateElement(old, child);
    else if (old.data !== child.data) old.data = child.data;
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

function updateElement(shown, wanted) {
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue; // The reader opens and closes things.
    if (name === "style") shown.style.cssText = value ?? ""; // The page's policy forbids setting it as an attribute.
    else if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  shown.onclick = wanted.onclick;
  updateChildren(shown, wanted);
}

// Keeps the choice if its label is still there.
function setChoices(select, labels) {
  const chosen = select.selectedOptions[0]?.textContent;
  render(select, labels.map((label) => element("option", {}, label)));
  select.selectedIndex = Math.max(labels.indexOf(chosen), 0);
}

function holdsSelection(holder) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(holder, true);
}

// Sizes a canvas for the screen, clears it, and returns its context.
function penFor(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  return pen;
}

// Calls `draw` when the width of the window or the theme changes.
function redrawOnChange(draw) {
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
