// Versions, pins and lines in few words. cli/render/status.py has the same rules.

const RUNS_SHOWN = 4;

// Rising pairs of a first and a last number.
function runsInShort(runs) {
  if (runs.length <= RUNS_SHOWN) return runs.map(([a, b]) => (a === b ? a : `${a}–${b}`)).join(", ");
  const total = runs.reduce((sum, [first, last]) => sum + last - first + 1, 0);
  return `${total} versions from ${runs[0][0]} to ${runs.at(-1)[1]}`;
}

function heldInShort(versions) {
  const runsByState = new Map();
  for (const { version, state, is_withdrawn: isWithdrawn } of versions) {
    const label = isWithdrawn ? "withdrawn" : state;
    const runs = runsByState.get(label) ?? [];
    if (runs.length && version <= runs.at(-1)[1] + 1) runs.at(-1)[1] = version;
    else runs.push([version, version]);
    runsByState.set(label, runs);
  }
  const parts = [...runsByState].map(([state, runs]) => runsInShort(runs) + (state === "ready" ? "" : ` (${state})`));
  return parts.join("; ");
}

// The status of the shard that has seen the model directory's latest state.
function latestStatus({ replicas }) {
  const ours = replicas.filter((each) => each.state !== "foreign" && each.status?.activation);
  const byAge = ({ activation: a }, { activation: b }) => a.epoch - b.epoch || a.version - b.version;
  return ours.map((each) => each.status).sort(byAge).at(-1);
}

function servedVersion(cluster) {
  const { is_pinned: isPinned, version } = latestStatus(cluster)?.activation ?? {};
  const pin = version === cluster.version ? "pinned" : `${version} is pinned, but not served yet`;
  return `version ${cluster.version}${isPinned ? ` (${pin})` : ""}`;
}

// One line that nobody keeps is the usual case, and needs no words.
function linesInShort(cluster) {
  const lines = latestStatus(cluster)?.lines ?? [];
  if (lines.length < 2 && !lines[0]?.is_kept) return "";
  const parts = [...lines].sort((a, b) => a.runs[0] - b.runs[0]).map(({ runs, is_kept: isKept }) => {
    const pairs = runs.flatMap((first, at) => (at % 2 ? [] : [[first, runs[at + 1]]]));
    return runsInShort(pairs) + (isKept ? " (kept)" : "");
  });
  return `Lines of versions: ${parts.join("; ")}`;
}
