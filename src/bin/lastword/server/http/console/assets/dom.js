// Elements. A string only ever becomes a text node or an attribute's value, never markup.

const isPresent = (value) => value !== undefined && value !== null && value !== false;

/** Replaces an element's children. Arrays are flattened; null, undefined and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Makes an element. An attribute that is a function listens to the event of that name. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  return fill(element, children);
}
