"""Turns a run's results into the tables and the chart of docs/performance.md."""

import dataclasses
import json
import re
import statistics
from pathlib import Path

from benchmarks.ceilings import COPY, MATMUL, READ
from benchmarks.drop_in import CUDNN, XLA, DropIn
from benchmarks.indexer import PLAIN
from benchmarks.measurement import Result
from benchmarks.programmable import FLEX, Programmable
from benchmarks.table import WORKLOADS
from benchmarks.workload import OURS, WITHOUT_OPTION, Workload

PEERS = ("cuDNN", "FA3")
CEILINGS = {
    READ: "a long read {:.0f} GB/s",
    COPY: "a long copy {:.0f} GB/s",
    MATMUL: "a bfloat16 matmul of size 8192 {:.0f} TFLOP/s",
}


def _is_option(workload: Workload) -> bool:
    return workload.name.startswith(("feature/", "cache/", "step/reproducible"))


def _is_top_k(workload: Workload) -> bool:
    return workload.name.startswith("topk/")


def _rivals(workload: Workload) -> tuple[str, ...]:
    if _is_top_k(workload):
        return (PLAIN,)
    if isinstance(workload, Programmable):
        return (FLEX,)
    if isinstance(workload, DropIn):
        return XLA, CUDNN
    return (WITHOUT_OPTION,) if _is_option(workload) else PEERS


@dataclasses.dataclass
class Run:
    card: str
    versions: str
    ceilings: dict[str, float]
    results: dict[str, Result]  # By workload.

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Run":
        fields = json.loads(path.read_text())
        results = {name: Result(**each) for name, each in fields.pop("results").items()}
        return cls(**fields, results=results)

    def workloads(self) -> list[Workload]:
        return [workload for workload in WORKLOADS if workload.name in self.results]

    def failed(self) -> list[str]:
        return [name for name, result in self.results.items() if OURS not in result.rates]

    def ratio(self, workload: Workload) -> float | None:
        """Our speed as a multiple of the best peer's, or of ours without the option."""
        rates = self.results[workload.name].rates
        others = [rates[name] for name in _rivals(workload) if name in rates]
        return rates[OURS] / max(others) if others and OURS in rates else None

    def row(self, workload: Workload) -> str:
        result, ratio = self.results[workload.name], self.ratio(workload)
        rates, time, rate = result.rates, "", "failed"
        if OURS in rates:
            time = f"{result.seconds[OURS] * 1e6:.1f}" + " (chain)" * bool(result.unchained_seconds)
            rate = f"{rates[OURS]:.0f} {workload.unit}"
            if workload.unit == "GB/s" and READ in self.ceilings:
                rate += f" ({rates[OURS] / self.ceilings[READ]:.0%} of a read)"
        cells = [workload.name, workload.describe(), time, rate]
        cells += [f"{rates[name]:.0f}" if name in rates else "" for name in _rivals(workload)]
        return f"|{'|'.join(cells)}|{'' if ratio is None else f'{ratio:.3f}'}|"

    def sections(self) -> dict[str, str]:
        """The generated parts of the page, by the name of their markers."""
        options = [each for each in self.workloads() if _is_option(each)]
        programmable = [each for each in self.workloads() if isinstance(each, Programmable)]
        drop_in = [each for each in self.workloads() if isinstance(each, DropIn)]
        top_k = [each for each in self.workloads() if _is_top_k(each)]
        others = [each for each in self.workloads() if _rivals(each) == PEERS]
        return {
            "summary": self._summary(others),
            "workloads": self._table(others, *PEERS, "Over the best peer"),
            "options": self._table(options, "Without the option", "Share of that speed"),
            "programmable": self._table(programmable, FLEX, "Ratio"),
            "top-k": self._table(top_k, PLAIN, "Ratio"),
            "drop-in": self._table(drop_in, XLA, CUDNN, "Over the best peer"),
        }

    def _table(self, workloads: list[Workload], *last_columns: str) -> str:
        header = ["Workload", "Shape", "Microseconds", OURS, *last_columns]
        rule = "|---|---|" + "---:|" * (len(header) - 2)
        return "\n".join([f"|{'|'.join(header)}|", rule, *map(self.row, workloads)])

    def _summary(self, workloads: list[Workload]) -> str:
        lines = [f"{self.card}; {self.versions}."]
        if self.ceilings:
            rates = (CEILINGS[name].format(rate) for name, rate in self.ceilings.items())
            lines += [f"The card's ceilings in this run: {', '.join(rates)}."]
        ratios = {each.name: ratio for each in workloads if (ratio := self.ratio(each))}
        if ratios:
            mean = statistics.geometric_mean(ratios.values())
            lines += [
                f"On the {len(ratios)} rows that have a peer, the geometric mean of the ratios to "
                f"the best one is {mean:.2f}."
            ]
        behind = [f"`{name}` ({ratio:.2f})" for name, ratio in ratios.items() if ratio < 0.99]
        if behind:
            lines += ["", f"More than 1% [behind](#rows-that-are-behind): {', '.join(behind)}."]
        for name, result in self.results.items():
            lines += [f"\n`{name}`: {problem}" for problem in result.problems]
        return "\n".join(lines)


def write_docs(run: Run, folder: Path) -> None:
    page = folder / "performance.md"
    text = page.read_text()
    for name, section in run.sections().items():
        between_markers = rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)"
        if not (match := re.search(between_markers, text)):
            raise ValueError(f"{page} has no markers for the {name}")
        text = f"{text[: match.start()]}{section}\n{text[match.end() :]}"
    page.write_text(text)
    _draw_chart(run, folder / "performance.png")


def _draw_chart(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [
        workload.name
        for workload in run.workloads()
        if workload.unit == "TFLOP/s" and "cuDNN" in run.results[workload.name].rates
    ]
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplots()
    colours = {"cuDNN": "#b8bec6", "FA3": "#6b7683", OURS: "#0b7a53"}
    for index, (contender, colour) in enumerate(colours.items()):
        places = [place + 0.28 * (index - 1) for place in range(len(names))]
        rates = [run.results[name].rates.get(contender, 0) for name in names]
        axes.bar(places, rates, 0.28, label=contender, color=colour, zorder=2)
    axes.set_xticks(range(len(names)), names, rotation=55, ha="right", fontsize=8)
    axes.set(ylabel="TFLOP/s", title=f"bfloat16 attention on an {run.card}", xlim=(-1, len(names)))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)
