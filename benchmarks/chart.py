"""The comparison as a picture: a panel for each load, and a stacked bar for each system."""

from pathlib import Path

from benchmarks.rounds import Round

_ROLES = {
    "caller": ("caller", "#9ecae1"),
    "router": ("router, or a peer's server", "#3182bd"),
    "shards": ("shards, or a peer's workers", "#e6842a"),
}


def draw(results: dict[tuple[str, str], Round], out: Path) -> None:
    """Write `compare.png` and `compare.svg`. `results` is keyed by load and system."""
    # Imported late, to keep it out of the process while that is being measured.
    from matplotlib.figure import Figure

    loads: dict[str, dict[str, Round]] = {}
    for (load, name), result in results.items():
        loads.setdefault(load, {})[name] = result
    heights = [len(systems) + 0.5 for systems in loads.values()]
    figure = Figure(
        figsize=(8, 0.8 + 0.55 * len(loads) + 0.24 * sum(heights)), layout="constrained"
    )
    panels = figure.subplots(len(loads), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (load, systems) in zip(panels, loads.items(), strict=True):
        ours = [name.startswith(("routed", "direct", "stock")) for name in systems]
        names = [f"shardbag {n}" if mine else n for n, mine in zip(systems, ours, strict=True)]
        ends = [0.0] * len(systems)
        for role, (label, color) in _ROLES.items():
            widths = [result.cpu_us[role] for result in systems.values()]
            bars = panel.barh(names, widths, left=ends, color=color, label=label)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
        panel.bar_label(bars, [f"{end:,.0f}" for end in ends], padding=3)
        panel.set_title(load, loc="left", fontsize=11, fontweight="bold")
        panel.set_xlim(0, 1.12 * max(ends))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Loads are batch x callers. Each panel has its own scale.")
    figure.suptitle("CPU µs per request, over all processes (less is better)")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out / "compare.png", dpi=130)
    figure.savefig(out / "compare.svg")
