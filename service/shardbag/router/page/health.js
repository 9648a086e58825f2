// What is wrong, from the router's report. cli/render/status.py has the same rules.

const REASONS_SHOWN = 6;

function slotOf({ status, last_seen: last }) {
  return (status ?? last)?.slot ?? null;
}

function lostSlots({ num_shards: length, replicas }) {
  const live = new Set(replicas.filter((each) => each.state === "serving").map(slotOf));
  return Array.from({ length }, (_, slot) => slot).filter((slot) => !live.has(slot));
}

function replicaTrouble(replica) {
  const { address, state, problem } = replica;
  if (state === "serving" && !problem) return [];
  const who = slotOf(replica) === null ? address : `${address} (shard ${slotOf(replica)})`;
  return [`${who} is ${state}${problem && `${state === "serving" ? ", but" : ":"} ${problem}`}`];
}

function healthOf(cluster, name) {
  const lost = lostSlots(cluster);
  const failure = cluster.problem || (lost.length ? `no replica of shard ${lost.join(", ")} is answering` : "");
  const others = cluster.is_root ? cluster.models.filter((each) => each.problem && each.name !== name) : [];
  const reasons = [
    ...(failure ? [failure] : []),
    ...cluster.replicas.flatMap(replicaTrouble),
    ...others.map((each) => `model ${quoted(each.name)} has a problem; see the list of models`),
  ];
  return { state: failure ? "incomplete" : reasons.length ? "degraded" : "ready", reasons };
}

function showHealth({ state, reasons }) {
  const shown = [...new Set(reasons)];
  if (shown.length > REASONS_SHOWN) {
    shown.splice(REASONS_SHOWN - 1, Infinity, `and ${shown.length - REASONS_SHOWN + 1} more, below`);
  }
  say("health", state);
  $("health").className = badge(state).className;
  update($("problem"), shown.map((reason) => withKey(reason, element("li", "", reason))));
  $("problem").hidden = !shown.length;
  $("problem").classList.toggle("warn", state === "degraded");
  document.body.classList.toggle("stale", state === "unknown");
}
