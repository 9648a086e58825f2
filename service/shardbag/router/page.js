"use strict";

const REFRESH_MS = 2000;
const VALUES_SHOWN = 6;
const EXAMPLE_FEATURES = 4;
const KEY_RANGE = 2 ** 32;
const COLORS = ["#2f5fd0", "#0b7f72", "#b4530a", "#8445c4", "#b92d6b", "#4f7a12", "#0b7299", "#6b6257"];
const TONES = { serving: "good", ready: "good", down: "bad", stalled: "bad", foreign: "bad" };

const $ = (id) => document.getElementById(id);
let token = "";
let shownVersion = "";
let shownList = "";
// On a root, the model that the panels are about. Otherwise, or while there is none, it is empty.
let chosen = "";
let defaultModel = "";

// Everything from a model or a request enters the page here, where strings become text nodes.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}

const picked = () => new URLSearchParams(location.search).get("model") ?? "";
const queryFor = (model) => (model ? `?${new URLSearchParams({ model })}` : "");
const cell = (content, className = "") => element("td", className, content);
const muted = (text) => element("span", "muted", text);
const count = (number) => number.toLocaleString("en-US");

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function inColorOf(shard, node) {
  node.style.backgroundColor = COLORS[shard % COLORS.length];
  return node;
}

const shardChip = (shard) => inColorOf(shard, element("span", "shard", `shard ${shard}`));

function alertIn(node, message) {
  node.textContent = message;
  node.hidden = !message;
}

// A JavaScript number would round a 64-bit id, so long integers are read as strings.
function parseExactly(text) {
  const stringOrNumber = /"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g;
  return JSON.parse(text.replace(stringOrNumber, (t) => (/^-?\d{16,}$/.test(t) ? `"${t}"` : t)));
}

async function call(path, body) {
  const response = await fetch(path, {
    method: body === undefined ? "GET" : "POST",
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(body === undefined ? 5000 : 60000),
    body,
  }).catch((error) => {
    throw new Error(`the router did not answer: ${error.message}`);
  });
  if (response.status === 401) $("sign-in").hidden = false;
  const answer = parseExactly(await response.text());
  if (response.ok) return answer;
  const id = response.headers.get("X-Request-Id");
  throw new Error(answer.error + (id ? ` (request ${id})` : ""));
}

function placement(table, pieces) {
  const span = table.keyed ? KEY_RANGE : table.num_embeddings;
  const areCopies = pieces.length > 1 && pieces[0].stop - pieces[0].start === span;
  const parts = pieces.sort((a, b) => a.start - b.start).map(({ start, stop, shard }) => {
    const some = table.keyed ? `${Math.round((100 * (stop - start)) / span)}% of keys` : `${count(start)}–${count(stop - 1)}`;
    const rows = stop - start === span ? `all ${table.keyed ? "keys" : "rows"}` : some;
    const label = `shard ${shard} · ${areCopies ? "a copy of " : ""}${rows}`;
    const part = inColorOf(shard, element("span", "piece", label));
    part.title = label;
    part.style.flexGrow = stop - start;
    return part;
  });
  return element("div", areCopies ? "bar copies" : "bar", parts);
}

function showName(name) {
  $("name").textContent = name;
  document.title = name ? `${name} · shardbag` : "shardbag";
}

function showModel(model) {
  showName(model.name);
  $("summary").textContent = `version ${model.version} · ${model.num_shards} shard(s) · plan ${model.plan_id}`;
  $("tables").replaceChildren(...model.tables.map((table) => element("tr", "",
    cell(table.name),
    cell(table.feature_names.join(", ")),
    cell(`${table.keyed ? `${table.keyed.key_type} keys` : count(table.num_embeddings)} × ${table.embedding_dim}`, "number"),
    cell((table.is_weighted ? "weighted " : "") + table.pooling + (table.keyed ? `, unknown: ${table.keyed.unknown}` : "")),
    cell(table.dtype),
    cell(placement(table, model.pieces.filter((piece) => piece.table === table.name))),
  )));
  $("request").value ||= exampleRequest(model);
  alertIn($("keys-hint"), keysHint(model));
}

function exampleFeatures(model) {
  const weighted = model.id_score_list_features.slice(0, 1);
  return [...model.id_list_features.slice(0, EXAMPLE_FEATURES - 1), ...weighted];
}

const tablesOf = (model, feature) => model.tables.filter((t) => t.feature_names.includes(feature));
const takesStrings = (table) => table.keyed?.key_type === "string";

function exampleIds(tables) {
  // The page knows no key of a keyed table, and some tables refuse made-up ones.
  if (tables.some((t) => t.keyed?.unknown === "error")) return "";
  if (tables.some(takesStrings)) return tables.every(takesStrings) ? '"a", "b"' : "";
  const lastRows = tables.filter((t) => !t.keyed).map((t) => t.num_embeddings - 1);
  return `0, ${lastRows.length ? Math.min(...lastRows) : 1}`;
}

function exampleRequest(model) {
  const weighted = model.id_score_list_features.slice(0, 1);
  const ids = (name) => exampleIds(tablesOf(model, name));
  const block = (field, names, bag) =>
    `  "${field}": {\n${names.map((n) => `    ${JSON.stringify(n)}: [[${bag(n)}]]`).join(",\n")}\n  }`;
  const blocks = [block("features", exampleFeatures(model), ids)];
  if (weighted.length) blocks.push(block("weights", weighted, (name) => ids(name) && "0.5, 2.0"));
  return `{\n${blocks.join(",\n")}\n}`;
}

function keysHint(model) {
  const forms = exampleFeatures(model).flatMap((name) => {
    const keyed = tablesOf(model, name).find((table) => table.keyed);
    return keyed ? [`${JSON.stringify(name)}: [[${takesStrings(keyed) ? '"a", "b"' : "7, 42"}]]`] : [];
  });
  return forms.length ? `This page knows no keys. Put in your own, as in ${forms.join(", ")}.` : "";
}

function modelRow({ name, version, problem }) {
  const link = element("a", "", name);
  link.href = queryFor(name);
  if (name === chosen) link.setAttribute("aria-current", "page");
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // Loading the page again would lose the token.
    if (name !== picked()) history.pushState(null, "", link.href);
    refresh();
  };
  const mark = name === defaultModel ? [element("span", "badge", "default")] : [];
  return element("tr", "", cell([link, ...mark]), cell(String(version || "–"), "number"), cell(problem));
}

function showModels({ is_root: isRoot, models }) {
  $("models-card").hidden = !isRoot;
  const hint = chosen || !models.length ? "" : " · choose one, since there is no default";
  const troubled = models.filter((model) => model.problem).length;
  $("models-hint").textContent = `· ${models.length} in all, ${troubled} with a problem${hint}`;
  // New rows would take the focus from a link, so only a change makes them.
  const list = JSON.stringify([models, chosen, defaultModel]);
  if (list !== shownList) $("models").replaceChildren(...(isRoot ? models : []).map(modelRow));
  shownList = list;
}

// Nothing of one model may stand under the name of another.
function choose(name) {
  if (name === chosen) return;
  chosen = name;
  shownVersion = $("summary").textContent = $("request").value = "";
  showName(name);
  $("tables").replaceChildren();
  $("replicas").replaceChildren();
  alertIn($("keys-hint"), "");
  clearAnswer();
}

function replicaRow({ address, state, problem, status }) {
  const versions = status?.versions ?? [];
  const named = versions.map((v) => v.version + (v.state === "ready" ? "" : ` (${v.state})`));
  return element("tr", "",
    cell(status ? shardChip(status.slot) : "?"),
    cell(address),
    cell(element("span", `badge ${TONES[state] ?? ""}`, state)),
    cell(named.join(", ")),
    cell(versions.length ? bytes(versions.reduce((sum, v) => sum + v.table_bytes, 0)) : "", "number"),
    cell(status?.device ?? ""),
    cell(status?.kernel ?? ""),
    cell(problem),
  );
}

function showHealth(state, problem) {
  $("health").textContent = state;
  $("health").className = `badge ${TONES[state] ?? "bad"}`;
  document.body.classList.toggle("stale", state === "unknown");
  alertIn($("problem"), problem);
}

// The shards as a whole, and as far as they have them, the wanted model's replicas and tables.
async function look(wanted) {
  const whole = await call("v1/shards");
  const name = whole.is_root ? wanted || whole.default_model : "";
  const listed = whole.models.find((model) => model.name === name);
  if (name && !listed) return { whole, name };
  const cluster = name && name !== whole.default_model ? await call(`v1/shards${queryFor(name)}`) : whole;
  const version = cluster.version_uid && `${name} ${cluster.version_uid} ${cluster.plan_id}`;
  const model = version && version !== shownVersion && await call(`v1/model${queryFor(name)}`);
  return { whole, name, cluster, version, model };
}

function show({ whole, name, cluster, version, model }) {
  $("sign-in").hidden = true;
  defaultModel = whole.default_model;
  choose(name);
  showModels(whole);
  $("tables-card").hidden = $("explain-card").hidden = whole.is_root && !version;
  $("replicas-card").hidden = !cluster;
  if (!cluster) {
    shownVersion = $("summary").textContent = "";
    showHealth("not served", whole.problem || `model ${JSON.stringify(name)} is not served`);
    return;
  }
  $("replicas").replaceChildren(...cluster.replicas.map(replicaRow));
  if (model) {
    showModel(model);
    shownVersion = version;
  }
  showHealth(cluster.problem ? "incomplete" : "ready", cluster.problem);
}

async function refresh() {
  const wanted = picked();
  try {
    const seen = await look(wanted);
    if (wanted === picked()) show(seen);
  } catch (error) {
    if (wanted === picked()) showHealth("unknown", error.message);
  }
}

function vector(values, shown = VALUES_SHOWN) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-30);
  const node = element("div", "vector", values.slice(0, shown).map((value) => {
    const number = element("span", "", String(Number(Number(value).toPrecision(4))));
    const strength = (0.3 * Math.abs(value)) / largest;
    number.style.backgroundColor = `rgb(${value < 0 ? "230 110 40" : "60 120 230"} / ${strength})`;
    number.title = value;
    return number;
  }));
  if (values.length > shown) {
    const more = element("button", "", `+${values.length - shown}`);
    more.title = "Show every value";
    more.onclick = () => node.replaceWith(vector(values, values.length));
    node.append(more);
  }
  return node;
}

function sampleRows(output, sample, index) {
  // Only a keyed table says whether an id is unknown.
  const noRow = (isUnknown, values) => (isUnknown ? "unknown" : isUnknown === false ? "found" : values ? "mapped" : "–");
  const rows = sample.ids.map(({ id, string, is_unknown: isUnknown, row, shard, weight, vector: values }) => [
    cell(string === undefined ? String(id) : JSON.stringify(string), "number"),
    cell(row === null ? muted(noRow(isUnknown, values)) : String(row), "number"),
    cell(shard === null ? muted("–") : shardChip(shard)),
    cell(weight === null ? "" : String(Number(weight.toPrecision(7))), "number"),
    cell(values ? vector(values) : muted("skipped")),
  ]).map((cells) => element("tr", "id", cells));
  const label = cell(sample.ids.length ? `= ${output.pooling}` : "empty bag", "number");
  label.colSpan = 4;
  if (sample.result || !rows.length) {
    rows.push(element("tr", "result", label, cell(sample.result ? vector(sample.result) : "")));
  }
  rows.forEach((row, position) => row.prepend(cell(position ? "" : muted(String(index)))));
  return rows;
}

function outputRows(output) {
  const pooling = output.pooling === "none" ? "a sequence" : output.pooling;
  const heading = element("th", "", output.name, muted(` · table ${output.table} · ${pooling}`));
  heading.colSpan = 6;
  const samples = output.samples.flatMap((sample, index) => sampleRows(output, sample, index));
  return element("tbody", "", element("tr", "", heading), samples);
}

function showExplanation({ version, outputs }, model) {
  const headings = ["Sample", "Id", "Row", "Shard", "Weight", "Vector"].map((text) =>
    element("th", ["Id", "Row", "Weight"].includes(text) ? "number" : "", text));
  const head = element("thead", "", element("tr", "", headings));
  $("outputs").replaceChildren(
    outputs.length ? element("table", "", head, outputs.map(outputRows)) : muted("No outputs."),
  );
  $("answered").textContent = `answered by version ${version}${model && ` of ${model}`}`;
}

function clearAnswer() {
  $("outputs").replaceChildren();
  $("answered").textContent = "";
  alertIn($("error"), "");
}

// A request that names no model is for the chosen one. The name is put into the text, since writing
// the request anew would round its 64-bit ids.
function addressed(text) {
  if (!chosen || !text.trimStart().startsWith("{")) return { text, model: "" };
  let request;
  try {
    request = JSON.parse(text);
  } catch {
    return { text, model: "" }; // The router says what is wrong with it.
  }
  if ("model" in request) return { text, model: request.model || defaultModel };
  const field = `"model": ${JSON.stringify(chosen)}${Object.keys(request).length ? "," : ""}`;
  return { text: text.replace("{", () => `{${field}`), model: chosen };
}

$("explain").onsubmit = async (event) => {
  event.preventDefault();
  clearAnswer(); // An earlier answer must never stand beside a new request.
  $("run").disabled = true;
  const asked = chosen;
  const { text, model } = addressed($("request").value);
  try {
    const answer = await call("v1/explain", text);
    if (asked === chosen) showExplanation(answer, model);
  } catch (error) {
    if (asked === chosen) alertIn($("error"), error.message);
  }
  $("run").disabled = false;
};

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  refresh();
};

window.onpopstate = refresh;

(async function keepFresh() {
  await refresh();
  setTimeout(keepFresh, REFRESH_MS);
})();
