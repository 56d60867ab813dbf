// Draws a job's duration and rows with plotly.js, in the colours of the style sheet.
"use strict";

const holder = document.getElementById("trend-data");
const dark = matchMedia("(prefers-color-scheme: dark)");

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function trace(name, tone, points, value, more = {}) {
  return {
    name,
    x: points.map((point) => point.at),
    y: points.map(value),
    customdata: points.map((point) => point.id),
    mode: points.length > 40 ? "lines" : "lines+markers",
    line: { color: colour(tone), width: 1.75 },
    marker: { color: colour(tone), size: 5 },
    ...more,
  };
}

const area = (tone) => ({ fill: "tozeroy", fillcolor: `${colour(tone)}1c` });
const dotted = (tone) => ({ line: { color: colour(tone), width: 1.5, dash: "dot" } });

function durations({ runs, purged }) {
  const longest = Math.max(...[...runs, ...purged].map((point) => point.seconds ?? 0));
  const units = [[3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => longest >= 2 * size) ?? [0.001, "ms"];
  const value = (point) => (point.seconds ?? 0) / size;
  const having = (...statuses) => runs.filter((run) => statuses.includes(run.status));
  const marks = (symbol, tone) => ({
    mode: "markers",
    cliponaxis: false,
    marker: { symbol, size: 9, color: colour(tone) },
  });
  const traces = [
    trace("purged, daily mean", "grey", purged, value),
    trace("succeeded", "green", having("succeeded"), value, area("green")),
    trace("failed", "red", having("failed"), value, marks("x", "red")),
    trace("stopped", "amber", having("stopped", "rolled_back"), value, marks("square", "amber")),
    // Nobody saw a dead run end, so it has no duration.
    trace("dead", "red", having("dead"), value, { ...marks("triangle-up", "red"), hoverinfo: "x+name" }),
  ];
  return [traces, { ticksuffix: ` ${unit}`, hoverformat: ",.1f" }];
}

function rows({ runs, purged }) {
  const ended = runs.filter((run) => run.status !== "running");
  const count = (name, tone, more) => trace(name, tone, ended, (run) => run[`count_${name}`], more);
  const others = [["updated", "violet"], ["rejected", "red"], ["deleted", "amber"]];
  const output = count("output", "blue", area("blue"));
  const input = count("input", "grey", dotted("grey"));
  const isUsed = (one) => one.y.some(Boolean);
  const traces = [
    trace("purged, daily mean", "grey", purged, (day) => day.count_output),
    ...[input].filter(isUsed),
    output,
    ...others.map((other) => count(...other)).filter(isUsed),
  ];
  const few = traces.every((one) => one.y.every((value) => value < 5));
  return [traces, { hoverformat: ",.0f", ...(few && { dtick: 1 }) }];
}

// The same stretch for both charts, a little wider than the data.
function span({ runs, purged }) {
  const times = [...runs, ...purged].map((point) => Date.parse(`${point.at.replace(" ", "T")}Z`));
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const margin = (last - first) / 50 || 3600e3;
  return [first - margin, last + margin].map((time) => new Date(time).toISOString().slice(0, -1));
}

function draw(id, range, [traces, yaxis]) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("quiet") };
  const axis = { automargin: true, zeroline: false, gridcolor: colour("line"), ticklabelstandoff: 6 };
  const layout = {
    font,
    margin: { l: 8, r: 8, t: 28, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.02, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
    xaxis: {
      ...axis,
      range,
      type: "date",
      showgrid: false,
      nticks: 6,
      hoverformat: "%Y-%m-%d %H:%M:%S",
      spikethickness: -2,
      spikecolor: colour("grey"),
    },
    yaxis: { ...axis, ...yaxis, rangemode: "tozero", fixedrange: true, nticks: 5 },
  };
  const config = { displayModeBar: false, responsive: true, showTips: false };
  return Plotly.react(id, traces.filter((one) => one.x.length), layout, config);
}

function openRun({ points }) {
  const point = points.find((one) => one.customdata);
  if (point) location.assign(holder.dataset.instance + point.customdata);
}

if (holder) {
  const trend = JSON.parse(holder.textContent);
  const drawAll = () =>
    Promise.all([
      draw("duration", span(trend), durations(trend)),
      draw("rows", span(trend), rows(trend)),
    ]);
  drawAll().then((charts) => charts.forEach((chart) => chart.on("plotly_click", openRun)));
  dark.addEventListener("change", drawAll);
}
