// The ways to inspect a drawing: a mouse gets a tooltip, and keys and taps get a line of text below the drawing.

const DRAG_PIXELS = 5;

const placeIn = (target, event) => {
  const box = target.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
};

// `describe` is given x and y within `target`, and returns lines of text or nothing.
// Call the function that this returns after each redraw, since something else may then be under the pointer.
function addTooltip(target, describe) {
  const tip = find("#tip");
  let pointer = null;
  const update = () => {
    if (!pointer) return;
    const isOver = target.contains(document.elementFromPoint(pointer.clientX, pointer.clientY));
    tip.textContent = (isOver && describe(...placeIn(target, pointer))?.join("\n")) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${clamp(pointer.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
    const below = pointer.clientY + 18;
    tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : pointer.clientY - tip.offsetHeight - 8}px`;
  };
  target.addEventListener("pointermove", (event) => {
    pointer = event.pointerType === "touch" ? null : event;
    update();
  });
  target.addEventListener("pointerleave", () => {
    pointer = null;
    tip.hidden = true;
  });
  addEventListener("scroll", update);
  return update;
}

// Tells taps from drags, for a mouse and a finger alike. `drag` and `drop` are given the first x and the present x.
function addGestures(target, { tap, drag, drop }) {
  let startX = null;
  let isDragging = false;
  const finish = (x) => {
    if (isDragging) drop?.(startX, x);
    [startX, isDragging] = [null, false];
  };
  target.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    [startX] = placeIn(target, event);
    target.setPointerCapture(event.pointerId);
  });
  target.addEventListener("pointermove", (event) => {
    const [x] = placeIn(target, event);
    isDragging ||= startX !== null && Math.abs(x - startX) > DRAG_PIXELS;
    if (isDragging) drag?.(startX, x);
  });
  target.addEventListener("pointerup", (event) => {
    if (startX !== null && !isDragging) tap(...placeIn(target, event));
    finish(placeIn(target, event)[0]);
  });
  target.addEventListener("pointercancel", () => finish(startX));
}

const ACTIONS = {
  previous: { symbol: "\u2190", label: "Previous", keys: ["ArrowLeft"] },
  next: { symbol: "\u2192", label: "Next", keys: ["ArrowRight"] },
  up: { symbol: "\u2191", label: "Up", keys: ["ArrowUp"] },
  down: { symbol: "\u2193", label: "Down", keys: ["ArrowDown"] },
  zoomIn: { symbol: "+", label: "Zoom in", keys: ["+", "=", "w", "Enter"] },
  zoomOut: { symbol: "\u2212", label: "Zoom out", keys: ["-", "s"] },
  earlier: { symbol: "\u00ab", label: "Earlier", keys: ["a", "PageUp"] },
  later: { symbol: "\u00bb", label: "Later", keys: ["d", "PageDown"] },
  whole: { symbol: "All", label: "Show all", keys: ["Escape", "0"] },
};

// `handlers` has functions under the names in ACTIONS. Each gets its keys on `target`, and a button for fingers.
function addActions(section, target, handlers) {
  const actions = Object.entries(handlers).map(([name, run]) => ({ ...ACTIONS[name], run }));
  find(".actions", section).append(...actions.map(({ symbol, label, keys, run }) => (
    element("button", { ariaLabel: label, title: `${label} (${keys[0]})`, onclick: run }, symbol))));
  target.addEventListener("keydown", (event) => {
    const action = actions.find(({ keys }) => keys.includes(event.key));
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action.run();
  });
}

function showReading(section, lines) {
  render(find(".reading", section), lines ? prose(lines.join("\n")) : []);
}
