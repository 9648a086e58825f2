// Keeping the page in step with the router, and answering the user.

const REFRESH_MS = 2000;

// What the router last said, and when. On a root, `name` is the model that the panels are about.
let seen = { name: "" };
let seenAt = null;
let refreshesBegun = 0;
let refreshShown = 0;
// The lookup whose answer or error is up: its text, its model, and what that model was then.
let asked = null;

const picked = () => new URLSearchParams(location.search).get("model") ?? "";
const identityOf = (each) => `${each.version_uid} ${each.plan_id}`;

// The shards as a whole, and as far as they have them, the wanted model's replicas and tables.
async function look(wanted) {
  const whole = await call("v1/shards");
  const name = whole.is_root ? wanted || whole.default_model : "";
  if (name && !whole.models.some((model) => model.name === name)) return { whole, name };
  const cluster = name && name !== whole.default_model ? await call(`v1/shards${queryFor(name)}`) : whole;
  if (!cluster.version_uid) return { whole, name, cluster };
  const isKnown = name === seen.name && seen.model && identityOf(seen.model) === identityOf(cluster);
  return { whole, name, cluster, model: isKnown ? seen.model : await call(`v1/model${queryFor(name)}`) };
}

function show(now) {
  const { whole, name, cluster, model } = now;
  // Nothing of one model may stand under the name of another.
  if (name !== seen.name) {
    asked = null;
    clearRequest();
    clearAnswer();
  }
  if (model && model !== seen.model) showExample(model);
  [seen, seenAt] = [now, new Date()];
  $("sign-in").hidden = true;
  $("explain-card").hidden = whole.is_root && !model;
  showHeading(model?.name ?? name, cluster);
  showModels(whole, name);
  showTables(model, cluster ? lostSlots(cluster) : []);
  showReplicas(cluster);
  const notServed = whole.problem || `model ${quoted(name)} is not served`;
  showHealth(cluster ? healthOf(cluster, name) : { state: "not served", reasons: [notServed] });
  markAnswer();
}

function showSilence(error) {
  const age = seenAt ? [`What follows is from ${seenAt.toLocaleString()}, and may be out of date.`] : [];
  showHealth({ state: "unknown", reasons: [error.message, ...age] });
}

async function refresh() {
  const [wanted, turn] = [picked(), ++refreshesBegun];
  const showIt = await look(wanted).then((now) => () => show(now), (error) => () => showSilence(error));
  if (wanted !== picked() || turn < refreshShown) return;
  refreshShown = turn;
  showIt();
}

// A request may name another model than the chosen one, and of that only the number is known.
function servedAs(name) {
  if (name === seen.name) return { version: seen.cluster?.version, uid: seen.cluster && identityOf(seen.cluster) };
  return { version: seen.whole?.models.find((model) => model.name === name)?.version };
}

function markAnswer() {
  if (!asked) return;
  const { version, uid } = servedAs(asked.model);
  const reasons = [];
  if (version !== asked.served.version || uid !== asked.served.uid) {
    const now = version === asked.served.version ? `another version ${version}, or another plan` : `version ${version}`;
    reasons.push(`the router now serves ${version ? now : "no version"}`);
  }
  if ($("request").value !== asked.text) reasons.push("the request has changed");
  say("old-answer", reasons.length ? `This answer is old: ${reasons.join(", and ")}.` : "");
}

// A request that names no model is for the chosen one. The name is put into the text, since writing
// the request anew would round its 64-bit ids.
function addressed(text) {
  const chosen = seen.name;
  if (!chosen || !text.trimStart().startsWith("{")) return { text, model: chosen };
  let request;
  try {
    request = JSON.parse(text);
  } catch {
    return { text, model: chosen }; // The router says what is wrong with it.
  }
  if ("model" in request) return { text, model: request.model || seen.whole.default_model };
  const field = `"model": ${JSON.stringify(chosen)}${Object.keys(request).length ? "," : ""}`;
  return { text: text.replace("{", () => `{${field}`), model: chosen };
}

async function runLookup() {
  await refresh(); // Or an answer from a version that is news to the page would soon be marked old.
  const [chosen, typed] = [seen.name, $("request").value];
  const { text, model } = addressed(typed);
  const served = servedAs(model);
  try {
    const answer = await call("v1/explain", text);
    if (chosen !== seen.name) return;
    showExplanation(answer, model, text);
    acceptRequest();
  } catch (error) {
    if (chosen !== seen.name) return;
    showRefusal(error.message, text);
  }
  asked = { text: typed, model, served };
  markAnswer();
}

$("explain").onsubmit = async (event) => {
  event.preventDefault();
  if ($("run").ariaDisabled === "true") return;
  $("run").ariaDisabled = "true"; // A button that is really disabled loses the focus.
  asked = null;
  clearAnswer();
  await runLookup();
  $("run").ariaDisabled = "false";
};

$("request").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("explain").requestSubmit();
};

$("request").oninput = () => {
  acceptRequest();
  markAnswer();
};

$("use-example").onclick = () => {
  $("request").focus();
  useExample();
  markAnswer();
};

$("models").onclick = (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault(); // Loading the page again would lose the token.
  if (link.search !== location.search) history.pushState(null, "", link.href);
  refresh();
};

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  refresh();
};

window.onpopstate = refresh;

(async function keepFresh() {
  try {
    await refresh();
  } finally {
    setTimeout(keepFresh, REFRESH_MS);
  }
})();
