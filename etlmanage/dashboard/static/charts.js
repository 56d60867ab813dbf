// Draws a job's duration and rows with plotly.js, in the colours of the style sheet.
"use strict";

const dataElement = document.getElementById("trend-data");
const dark = matchMedia("(prefers-color-scheme: dark)");
const DOUBLE_CLICK = 400; // milliseconds
const HEADROOM = 1.3;

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// `detail` is the second line of a point's label. The server has spelled the rest.
function trace(name, tone, points, value, detail, more = {}) {
  return {
    name,
    legendgroup: name,
    x: points.map((point) => point.at),
    y: points.map(value),
    customdata: points.map((point) => point.href),
    hovertext: points.map((point) => `${point.title}<br>${detail(point)}`),
    hoverinfo: "text",
    mode: points.length > 40 ? "lines" : "lines+markers",
    cliponaxis: false,
    line: { color: colour(tone), width: 1.75 },
    marker: { color: colour(tone), size: 6 },
    ...more,
  };
}

const area = (tone) => ({ fill: "tozeroy", fillcolor: `${colour(tone)}1c` });
const dotted = (tone) => ({ line: { color: colour(tone), width: 1.5, dash: "dot" } });

// Ends the axis a little above `most`. Greater values are drawn at its edge, each in a ring, and
// their labels give the true value.
function withOutliers(traces, most, yaxis) {
  const edge = most * HEADROOM;
  const x = [...new Set(traces.flatMap((line) => line.x.filter((_, place) => line.y[place] > edge)))];
  if (!most || !x.length) return [traces, yaxis];
  const rings = {
    name: "off the scale",
    x,
    y: x.map(() => edge),
    mode: "markers",
    cliponaxis: false,
    hoverinfo: "skip",
    marker: { symbol: "circle-open", size: 17, color: colour("text") },
  };
  const clipped = traces.map((line) => ({ ...line, y: line.y.map((value) => Math.min(value, edge)) }));
  return [[...clipped, rings], { ...yaxis, range: [0, edge] }];
}

function durations({ runs, purged, marks, most_seconds: longest }) {
  const units = [[3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => longest >= 2 * size) ?? [0.001, "ms"];
  const value = (point) => (point.seconds ?? 0) / size; // nobody saw a dead run end
  const draw = (name, tone, points, more) => trace(name, tone, points, value, (point) => point.text, more);
  const having = (points, ...statuses) => points.filter((point) => statuses.includes(point.status));
  // Of overlapping points plotly picks the smallest, then the last. So that a failure wins over
  // its retry, each mark has an invisible copy, as small as a point of the line.
  const marked = (name, tone, symbol, points) => {
    const marker = { symbol, size: 10, color: colour(tone) };
    return [
      draw(name, tone, points, { mode: "markers", cliponaxis: false, marker, hoverinfo: "skip" }),
      draw(name, tone, points, { mode: "markers", opacity: 0, showlegend: false }),
    ];
  };
  const traces = [
    draw("purged", "grey", having(purged, "succeeded")),
    draw("succeeded", "green", having(runs, "succeeded"), area("green")),
    ...marked("stopped", "amber", "square", having(marks, "stopped", "rolled_back")),
    ...marked("dead", "red", "triangle-up", having(marks, "dead")),
    ...marked("failed", "red", "x", having(marks, "failed")),
  ];
  return withOutliers(traces, longest / size, { ticksuffix: ` ${unit}` });
}

function rows({ runs, purged, most_rows: most }) {
  const draw = (name, tone, points, kind, more) => {
    const value = (point) => point[`count_${kind}`];
    const detail = (point) => `${kind} ${value(point).toLocaleString("en", { maximumFractionDigits: 1 })}`;
    return trace(name, tone, points, value, detail, more);
  };
  const count = (kind, tone, more) => draw(kind, tone, runs, kind, more);
  const others = [["updated", "violet"], ["rejected", "red"], ["deleted", "amber"]];
  const isUsed = (line) => line.y.some(Boolean);
  const traces = [
    draw("purged", "grey", purged, "output"),
    ...[count("input", "grey", dotted("grey"))].filter(isUsed),
    ...others.map((other) => count(...other)).filter(isUsed),
    count("output", "blue", area("blue")),
  ];
  return withOutliers(traces, most, most < 5 ? { dtick: 1 } : {});
}

// The same stretch for both charts, a little wider than the data.
function span({ runs, purged, marks }) {
  const times = [...runs, ...purged, ...marks].map((point) => Date.parse(`${point.at.replace(" ", "T")}Z`));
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
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.05, yanchor: "bottom", traceorder: "normal" },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
    xaxis: { ...axis, range, type: "date", showgrid: false, nticks: 6 },
    yaxis: { ...axis, ...yaxis, rangemode: "tozero", fixedrange: true, nticks: 5 },
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset", doubleClickDelay: DOUBLE_CLICK };
  return Plotly.react(id, traces.filter((line) => line.x.length), layout, config);
}

// A click waits to see whether it is half of a double click, which zooms out.
function openOnClick(chart) {
  let doubleAt = -Infinity;
  chart.on("plotly_doubleclick", () => (doubleAt = performance.now()));
  chart.on("plotly_click", ({ points: [{ customdata: href }] }) => {
    const at = performance.now();
    setTimeout(() => href && doubleAt < at - DOUBLE_CLICK && location.assign(href), DOUBLE_CLICK);
  });
}

if (dataElement) {
  const trend = JSON.parse(dataElement.textContent);
  const drawAll = () =>
    Promise.all([
      draw("duration", span(trend), durations(trend)),
      draw("rows", span(trend), rows(trend)),
    ]);
  drawAll().then((charts) => charts.forEach(openOnClick));
  dark.addEventListener("change", drawAll);
}
