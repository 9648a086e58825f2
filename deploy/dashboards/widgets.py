"""The frame and the two kinds of panel that the dashboards share."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import BigValueColorMode

_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def frame(name: str) -> dashboard.Dashboard:
    source = dashboard.DatasourceVariable("datasource").type("prometheus")
    # "All" also matches series with no namespace, as outside Kubernetes.
    namespace = _variable("namespace", "shardbag_ready").include_all(True).all_value(".*")
    # Likewise for series with no model, as from release 0.1.0.
    model = _variable("model", 'shardbag_model_available{namespace=~"$namespace", job="$job"}')
    return (
        dashboard.Dashboard(f"shardbag: {name}")
        .uid(f"shardbag-{name}")
        .tags(["shardbag"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(source)
        .with_variable(namespace)
        .with_variable(_variable("job", 'shardbag_ready{namespace=~"$namespace"}'))
        .with_variable(model.multi(True).include_all(True).all_value(".*"))
    )


def graph(title: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` maps each legend to its query."""
    panel = timeseries.Panel().title(title).datasource(_SOURCE).unit(unit).min(0).span(8).height(8)
    for name, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(name).expr(query).legend_format(legend))
    return panel


def number(title: str, unit: str, query: str, legend: str = "") -> stat.Panel:
    panel = stat.Panel().title(title).datasource(_SOURCE).unit(unit).span(4).height(4)
    target = prometheus.Dataquery().ref_id("A").expr(query).instant()
    if legend:
        target.legend_format(legend)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.color_mode(BigValueColorMode.NONE).with_target(target)


def as_json(board: dashboard.Dashboard) -> str:
    built = board.build()
    for position, panel in enumerate(built.panels or (), start=1):
        panel.id_val = position
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
