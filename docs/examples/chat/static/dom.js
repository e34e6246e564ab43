export const $ = (id) => document.getElementById(id);

/** All text enters the page here, or through textContent or append. None is ever read as HTML. */
export function add(parent, tag, className = "", textContent = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent });
  return parent.appendChild(element);
}

/** A screen reader repeats a live region whenever it is written to, even with the same text. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** On a touch screen, focus in the message box would bring up the keyboard. */
export function restFocus() {
  $(matchMedia("(pointer: coarse)").matches ? "log" : "prompt").focus();
}

/** Change the page. If that takes away the button that had the focus, give the focus a new place. */
export function keepingFocus(change) {
  const focused = document.activeElement;
  change();
  if (!focused.isConnected || focused.disabled) restFocus();
}

/** Keep the end of `box` in view as it grows, except while the user has scrolled up to read. */
export function stickToEnd(box) {
  let isStuck = true;
  let top = 0;
  const toEnd = () => {
    isStuck = true;
    box.scrollTop = box.scrollHeight;
    top = box.scrollTop;
  };
  const look = () => {
    if (box.scrollHeight - box.scrollTop - box.clientHeight < 8) isStuck = true;
    else if (box.scrollTop < top) isStuck = false;
    top = box.scrollTop;
  };
  box.addEventListener("scroll", look);
  const observer = new ResizeObserver(() => isStuck && toEnd());
  for (const element of [box, ...box.children]) observer.observe(element);
  return toEnd;
}
