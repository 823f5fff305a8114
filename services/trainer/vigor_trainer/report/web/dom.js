// Builds the page's elements. Strings only ever become text nodes or attribute values.

/** `el("p.note", {title: "…"}, "text", child)`. Children that are null or false are left out. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const key in value) node.style.setProperty(key, value[key]);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  fill(node, rest);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((each) => each != null && each !== false));
}

/** Shows a node for each item. One whose item is unchanged stays, with its focus and selection. */
function sync(container, items, keyOf, build, versionOf = JSON.stringify) {
  const earlier = new Map([...container.children].map((node) => [node.itemKey, node]));
  const nodes = items.map((item) => {
    const [itemKey, version] = [keyOf(item), versionOf(item)];
    const old = earlier.get(itemKey);
    if (old?.version === version) return old;
    const node = Object.assign(build(item), { itemKey, version });
    if (old?.open !== undefined) node.open = old.open;
    return node;
  });
  const kept = new Set(nodes);
  for (const node of [...container.children]) if (!kept.has(node)) node.remove();
  let next = container.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else container.insertBefore(node, next);
  }
}

/** A value of any JSON type, as text. */
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

const swatch = (colour) => el("span.swatch", { style: { background: `var(${colour})` } });

const section = (id, title, note, ...content) =>
  el("section", { id }, el("h2", title), note && el("p.note", note), content);

function table(head, rows) {
  const header = el(
    "tr",
    head.map((cell) => el("th", { scope: "col" }, cell)),
  );
  const body = rows.map((row) =>
    el(
      "tr",
      row.map((cell) => el("td", cell ?? "–")),
    ),
  );
  return el("div.card.scrolls", el("table", el("thead", header), el("tbody", body)));
}

/** Updates the page without moving what the reader is looking at. */
function keepingScroll(update) {
  const anchor = [...document.querySelectorAll("main > section")].find(
    (each) => each.getBoundingClientRect().bottom > innerHeight / 3,
  );
  const top = anchor?.getBoundingClientRect().top;
  const isAtTop = scrollY === 0;
  update();
  if (anchor && !isAtTop) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

const pageData = () => JSON.parse(document.getElementById("data").textContent);
