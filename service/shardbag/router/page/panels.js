// The heading, and the lists of models, tables and replicas.

const KEY_RANGE = 2 ** 32;

function showHeading(name, cluster) {
  say("name", printable(name));
  document.title = name ? `${name} · shardbag` : "shardbag";
  const facts = cluster?.version_uid ? [servedVersion(cluster), `${cluster.num_shards} shard(s)`, `plan ${cluster.plan_id}`] : [];
  update($("summary"), joined(facts, " · "));
}

function modelRow({ name, version, problem }, isChosen, isDefault) {
  const link = element("a", "", named(name));
  link.href = queryFor(name);
  if (isChosen) link.setAttribute("aria-current", "page");
  const mark = isDefault ? element("span", "badge", "default") : "";
  return withKey(name, element("tr", "", cell([link, mark]), cell(String(version || "–"), "number", "version"), cell(problem)));
}

function showModels({ is_root: isRoot, models, default_model: defaultModel }, chosen) {
  $("models-card").hidden = !isRoot;
  const hint = chosen || !models.length ? "" : " · choose one, since there is no default";
  const troubled = models.filter((model) => model.problem).length;
  say("models-hint", `· ${models.length} in all, ${troubled} with a problem${hint}`);
  const row = (model) => modelRow(model, model.name === chosen, model.name === defaultModel);
  update($("models"), isRoot ? models.map(row) : []);
}

function placement(table, pieces, lost) {
  const span = table.keyed ? KEY_RANGE : table.num_embeddings;
  const areCopies = pieces.length > 1 && pieces[0].stop - pieces[0].start === span;
  const parts = pieces.sort((a, b) => a.start - b.start).map(({ start, stop, shard }) => {
    const some = table.keyed ? `${Math.round((100 * (stop - start)) / span)}% of keys` : `${count(start)}–${count(stop - 1)}`;
    const rows = stop - start === span ? `all ${table.keyed ? "keys" : "rows"}` : some;
    const isLost = lost.includes(shard);
    const holder = element("span", "", isLost ? `✕ shard ${shard} is down ·` : `shard ${shard} ·`);
    const label = [holder, " ", element("span", "", (areCopies ? "a copy of " : "") + rows)];
    const part = isLost ? element("span", "piece lost", label) : inColorOf(shard, element("span", "piece", label));
    part.style.flexGrow = stop - start;
    return part;
  });
  return element("div", areCopies ? "bar copies" : "bar", parts);
}

// How much of a table no shard can give. Pieces that start at the same row are copies.
function lossOf(pieces, lost) {
  const reachable = new Set(pieces.filter((piece) => !lost.includes(piece.shard)).map((piece) => piece.start));
  if (pieces.every((piece) => reachable.has(piece.start))) return "";
  return reachable.size ? "partly down" : "down";
}

function tableRow(table, pieces, lost) {
  const { keyed } = table;
  const loss = lossOf(pieces, lost);
  return withKey(table.name, element("tr", loss && "affected",
    cell(element("div", "names", named(table.name), loss ? [" ", badge(loss)] : [])),
    cell(element("div", "names", joined(table.feature_names.map(named), ", ")), "", "features"),
    cell(`${keyed ? `${keyed.key_type} keys` : count(table.num_embeddings)} × ${table.embedding_dim}`, "number"),
    cell(table.ids + (keyed ? `, unknown: ${keyed.unknown}` : ""), "words", "ids"),
    cell((table.is_weighted ? "weighted " : "") + table.pooling, "words", "pooling"),
    cell(table.dtype, "words", "stored"),
    cell(placement(table, pieces, lost)),
  ));
}

function showTables(model, lost) {
  const tables = model?.tables ?? [];
  const pieces = new Map(tables.map((table) => [table.name, []]));
  for (const piece of model?.pieces ?? []) pieces.get(piece.table).push(piece);
  update($("tables"), tables.map((table) => tableRow(table, pieces.get(table.name), lost)));
  const affected = $("tables").querySelectorAll(".affected").length;
  say("tables-hint", affected ? `· ${affected} of ${tables.length} tables have rows that no shard serves` : "");
  $("tables-card").hidden = !model;
}

function replicaRow({ slot, address, state, problem, status }) {
  const versions = status?.versions ?? [];
  return withKey(address || slot, element("tr", "",
    cell(slot === null ? muted("unknown") : shardChip(slot), "words"),
    cell(address),
    cell(badge(state)),
    cell(heldInShort(versions), "", "versions"),
    cell(versions.length ? bytes(versions.reduce((sum, v) => sum + v.table_bytes, 0)) : "", "number", "held"),
    cell(status?.device ?? "", "words", "device"),
    cell(status?.kernel ?? "", "words", "kernel"),
    cell(problem),
  ));
}

function showReplicas(cluster) {
  $("replicas-card").hidden = !cluster;
  const rows = (cluster?.replicas ?? []).map((replica) => ({ ...replica, slot: slotOf(replica) }));
  // The router forgets an address that has left DNS, and then nothing else would show its slot.
  for (const slot of cluster ? lostSlots(cluster) : []) {
    const problem = "no address is known to hold it";
    if (!rows.some((row) => row.slot === slot)) rows.push({ slot, address: "", state: "missing", problem });
  }
  const rank = (row) => row.slot ?? Number.MAX_SAFE_INTEGER;
  rows.sort((a, b) => rank(a) - rank(b) || a.address.localeCompare(b.address));
  update($("replicas"), rows.map(replicaRow));
  say("lines", cluster ? linesInShort(cluster) : "");
}
