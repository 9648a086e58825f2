// A lookup, step by step.

const VALUES_SHOWN = 6;
const COLUMNS = ["Sample", "Id", "Row", "Shard", "Weight", "Vector"];

function vectorValue(value, largest) {
  const number = element("span", "", String(Number(Number(value).toPrecision(4))));
  const strength = (0.3 * Math.abs(value)) / largest;
  number.style.backgroundColor = `rgb(${value < 0 ? "230 110 40" : "60 120 230"} / ${strength})`;
  number.title = value;
  return number;
}

function vector(values) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-30);
  const numbers = (start, stop) => values.slice(start, stop).map((value) => vectorValue(value, largest));
  const node = element("div", "vector", numbers(0, VALUES_SHOWN));
  if (values.length <= VALUES_SHOWN) return node;
  // The button stays when it is pressed, so the keyboard keeps its place.
  const more = element("button", "");
  let rest = [];
  const label = () => {
    more.textContent = rest.length ? "fewer" : `+${values.length - VALUES_SHOWN}`;
    more.title = rest.length ? "Show the first values only" : "Show every value";
    more.setAttribute("aria-expanded", rest.length > 0);
  };
  more.onclick = () => {
    for (const number of rest) number.remove();
    rest = rest.length ? [] : numbers(VALUES_SHOWN);
    for (const number of rest) more.before(number);
    label();
  };
  label();
  node.append(more);
  return node;
}

const asSigned = (id) => String(BigInt.asIntN(64, BigInt(id)));

// The router has only an id's 64 bits, so how it was written comes from the request.
function typedBag(request, feature, sample) {
  const own = (object) => (object && Object.hasOwn(object, feature) ? object[feature] : undefined);
  return [own(request.features)?.[own(request.inverse_indices)?.[sample] ?? sample]].flat();
}

function idCell({ id, string, row, unsigned_id: unsigned }, typed) {
  if (string !== undefined) return cell(element("div", "typed", named(JSON.stringify(string))), "number", "id");
  const shown = /^-?\d+$/.test(typed) && asSigned(typed) === String(id) ? String(typed) : String(id);
  // The row is worked out from this number.
  const read = String(unsigned ?? id);
  const note = row === null || read === shown ? [] : [" ", element("div", "typed muted", `read as ${read}`)];
  return cell([element("div", "typed", shown), ...note], "number", "id");
}

function stepRow(step, typed) {
  const { is_unknown: isUnknown, row, shard, weight, vector: values } = step;
  // Only a keyed table says whether an id is unknown.
  const noRow = isUnknown ? "unknown" : isUnknown === false ? "found" : values ? "mapped" : "–";
  return element("tr", "id",
    idCell(step, typed),
    cell(row === null ? muted(noRow) : String(row), "number", "row"),
    cell(shard === null ? muted("–") : shardChip(shard)),
    cell(weight === null ? "" : String(Number(weight.toPrecision(7))), "number", "weight"),
    cell(values ? vector(values) : muted("skipped")),
  );
}

function sampleRows(output, sample, index, request) {
  const typed = typedBag(request, output.feature, index);
  const rows = sample.ids.map((step, position) => stepRow(step, typed[position]));
  const label = cell(sample.ids.length ? `= ${output.pooling}` : "empty bag", "number");
  label.colSpan = 4;
  if (sample.result || !rows.length) {
    rows.push(element("tr", "result", label, cell(sample.result ? vector(sample.result) : "")));
  }
  rows.forEach((row, position) => row.prepend(cell(position ? "" : muted(String(index)), "", "sample")));
  return rows;
}

function outputRows(output, request) {
  const pooling = output.pooling === "none" ? "a sequence" : output.pooling;
  const heading = element("th", "", named(output.name), muted(" · table ", named(output.table), ` · ${pooling}`));
  heading.colSpan = COLUMNS.length;
  const samples = output.samples.flatMap((sample, index) => sampleRows(output, sample, index, request));
  return element("tbody", "", element("tr", "", heading), samples);
}

function showExplanation({ version, outputs }, model, text) {
  const request = parseExactly(text);
  const headings = COLUMNS.map((name) => element("th", ["Id", "Row", "Weight"].includes(name) ? "number" : "", name));
  const head = element("thead", "", element("tr", "", headings));
  const bodies = outputs.map((output) => outputRows(output, request));
  $("outputs").replaceChildren(outputs.length ? element("table", "stacks", head, bodies) : muted("No outputs."));
  say("answered", `answered by version ${version}${model && ` of ${model}`}`);
}

// An error names an id by its signed value too.
function showRefusal(message, text) {
  const mentioned = new Set(message.match(/-\d+/g));
  const large = new Set(text.match(/(?<![\w".-])\d{19,20}(?![\w".])/g));
  const meant = [...large].filter((id) => BigInt(id) < 2n ** 64n && mentioned.has(asSigned(id)));
  say("error", [message, ...meant.map((id) => `${asSigned(id)} has the same 64 bits as ${id}`)].join("; "));
}

function clearAnswer() {
  $("outputs").replaceChildren();
  for (const id of ["answered", "error", "old-answer"]) say(id, "");
}
