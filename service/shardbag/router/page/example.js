// The request that the page offers, and whether the one in the box still fits the model.

const EXAMPLE_FEATURES = 4;

// The last example, and the tables as they were when the request was last written or run.
let example = "";
let tablesNow = "";
let tablesOfRequest = "";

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
    `  "${field}": {\n${names.map((n) => `    ${quoted(n)}: [[${bag(n)}]]`).join(",\n")}\n  }`;
  const blocks = [block("features", exampleFeatures(model), ids)];
  if (weighted.length) blocks.push(block("weights", weighted, (name) => ids(name) && "0.5, 2.0"));
  return `{\n${blocks.join(",\n")}\n}`;
}

function keysHint(model) {
  const forms = exampleFeatures(model).flatMap((name) => {
    const keyed = tablesOf(model, name).find((table) => table.keyed);
    return keyed ? [`${quoted(name)}: [[${takesStrings(keyed) ? '"a", "b"' : "7, 42"}]]`] : [];
  });
  return forms.length ? `This page knows no keys. Put in your own, as in ${forms.join(", ")}.` : "";
}

// An example follows the model. What the user wrote stays, and is marked.
function showExample(model) {
  const isUntouched = $("request").value === example;
  const shapeOf = (t) => [t.name, t.feature_names, t.ids, t.is_weighted, t.keyed?.key_type ?? t.num_embeddings];
  tablesNow = JSON.stringify(model.tables.map(shapeOf));
  example = exampleRequest(model);
  if (isUntouched) useExample();
  say("keys-hint", keysHint(model));
  markRequest();
}

function useExample() {
  if ($("request").value !== example) $("request").value = example;
  acceptRequest();
}

function acceptRequest() {
  tablesOfRequest = tablesNow;
  markRequest();
}

function markRequest() {
  $("use-example").hidden = !example || $("request").value === example;
  say("old-request", tablesOfRequest === tablesNow ? "" : "The model's tables have changed since this request was written.");
}

function clearRequest() {
  example = tablesNow = "";
  useExample();
  say("keys-hint", "");
}
