// Making nodes, and putting them on the page.

const COLORS = ["#2f5fd0", "#0b7f72", "#b4530a", "#8445c4", "#b92d6b", "#4f7a12", "#0b7299", "#6b6257"];
const TONES = { serving: "good", ready: "good", degraded: "warn", loading: "warn", standby: "warn" };

const $ = (id) => document.getElementById(id);

// Everything from a model or a request enters the page here, where strings become text nodes.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children.flat()) if (child !== "") made.append(child);
  return made;
}

// The label stands in for the column's heading in a narrow window.
function cell(content, className = "", label = "") {
  const made = element("td", className, content);
  if (label) made.dataset.label = label;
  return made;
}

// Control characters are spelled out, since they could hide in a name or turn its line round.
function printable(name) {
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return name.replace(/[\p{Cc}\p{Cf}]/gu, (found) => found.split("").map(escaped).join(""));
}

const quoted = (name) => printable(JSON.stringify(name));
const named = (name) => element("bdi", "", printable(name));
const muted = (...content) => element("span", "muted", ...content);
const badge = (state) => element("span", `badge ${TONES[state] ?? "bad"}`, state);
const count = (number) => number.toLocaleString("en-US");
const joined = (items, between) => items.flatMap((item, index) => (index ? [between, item] : [item]));

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function inColorOf(shard, node) {
  node.style.backgroundColor = COLORS[shard % COLORS.length];
  return node;
}

const shardChip = (shard) => inColorOf(shard, element("span", "shard", `shard ${shard}`));

// A node with a key stays the same node when others come and go around it.
function withKey(key, node) {
  node.dataset.key = key;
  return node;
}

// Gives `parent` these children by changing only what differs, so selections and the focus stay.
function update(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const wanted = children.map((child) => (typeof child === "string" ? new Text(child) : child));
  const spare = new Map([...parent.childNodes].map((node) => [keyOf(node), []]));
  for (const node of parent.childNodes) spare.get(keyOf(node)).push(node);
  const nodes = wanted.map((fresh) => {
    const old = spare.get(keyOf(fresh))?.shift();
    if (old && !old.isEqualNode(fresh)) makeLike(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function makeLike(old, fresh) {
  if (old instanceof Text) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // The page's policy forbids the attribute.
    else old.setAttribute(name, value);
  }
  update(old, [...fresh.childNodes]);
}

function say(id, text) {
  update($(id), text ? [text] : []);
  $(id).hidden = !text;
}
