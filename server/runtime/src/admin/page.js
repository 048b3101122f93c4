// @ts-check
// Renders status.json and /calls once per second. Data is inserted as text nodes, never as markup.

/**
 * @typedef {{second: number} & Record<string, number>} HistoryBucket
 * @typedef {{name: string, source: string, age_seconds: number}} Hold
 * @typedef {{method: string, caller: string, phase: string, age_seconds: number,
 *   caller_has_left: boolean, trace_id: string | null, holds: Hold[], hold_count: number}} Call
 * @typedef {{calls: Call[], call_count: number}} OldestCalls
 * @typedef {{name: string, calls_per_second: number, refused_per_second: number}} Rates
 * @typedef {Rates & {failed_per_second: number, seconds: Record<string, number[]>}} Method
 * @typedef {{serving: boolean, uptime_seconds: number, history: HistoryBucket[], methods: Method[],
 *   diagnosis: {overloaded: boolean, symptom: string, reason: string, method: string, caller: string | null} | null,
 *   reasons: Record<string, {per_second: number, description: string}>,
 *   callers: (Rates & {level: string, share: number, in_flight: number, delayed: number})[], caller_count: number,
 *   connections: {peer: string, age_seconds: number, calls: number, buffered_bytes: number}[],
 *   settings: Record<string, unknown>}
 *   & Record<"now" | "phases" | "pool" | "refusals" | "method_limits", Record<string, number>>} Status
 * @typedef {(value: number) => string} Format
 * @typedef {Node | string} Content
 */

const PHASES = ["Total", "Queued", "Running", "Held", "Waiting"];
/** @type {Record<string, string>} */
const PRIORITIES = { light: "high", medium: "medium", heavy: "low" };
const MAX_CALLS_SHOWN = 5;
const MAX_HOLD_LINES_SHOWN = 4;
const MAX_METHODS_SHOWN = 20;
const FETCH_TIMEOUT_MILLIS = 5000;

/** When the server last responded, or else when the page was opened. */
let lastResponseAt = new Date();

/** @type {Format} */
const formatCount = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** @type {Format} */
function formatDuration(seconds) {
  /** @type {[string, number][]} */
  const units = [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3], ["µs", 1e-6]];
  const unit = units.find(([, size]) => seconds >= size);
  return unit ? `${Number((seconds / unit[1]).toPrecision(3))} ${unit[0]}` : "0";
}

/** Formats the number of rows that a list omits. @param {number} count @param {string} noun */
function formatOmitted(count, noun) {
  return count > 0 ? `and ${count.toLocaleString("en")} more ${noun}${count === 1 ? "" : "s"}` : "";
}

/**
 * @param {string} tag With the prefix `svg:` for SVG.
 * @param {Record<string, string | number>} attributes
 * @param {...Content} children
 */
function createElement(tag, attributes, ...children) {
  const namespace = tag.startsWith("svg:") ? "2000/svg" : "1999/xhtml";
  const node = document.createElementNS(`http://www.w3.org/${namespace}`, tag.replace("svg:", ""));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/** Creates a name that may wrap after each dot and slash. @param {string} name */
function createName(name) {
  return createElement("span", {}, ...name.split(/(?<=[./])/).flatMap((part) => [part, createElement("wbr", {})]));
}

/** Creates a number that is highlighted unless it is zero. @param {number} value @param {string} colour */
function createErrorCount(value, colour) {
  return value > 0 ? createElement("b", { class: colour }, formatCount(value)) : "0";
}

/** @param {Element} element */
function containsSelection(element) {
  const selection = getSelection();
  return Boolean(selection && !selection.isCollapsed && selection.containsNode(element, true));
}

/** Marks each section in which text is selected as paused, and unmarks the others. */
function updatePausedMarks() {
  for (const section of document.querySelectorAll("section")) {
    const content = section.querySelector("[id]");
    const mark = section.querySelector("mark") ?? section.appendChild(createElement("mark", {}, "paused while text is selected"));
    mark.toggleAttribute("hidden", !content?.hasChildNodes() || !containsSelection(content));
  }
}

/** Replaces the children of element `id`, unless they are unchanged or the user has selected them.
 * @param {string} id @param {...Content} children */
function updateElement(id, ...children) {
  const shown = document.getElementById(id);
  const next = createElement("div", {}, ...children);
  if (shown && shown.innerHTML !== next.innerHTML && !(shown.hasChildNodes() && containsSelection(shown))) {
    shown.replaceChildren(...next.childNodes);
  }
}

/** @param {string} id @param {string[]} headings @param {Content[][]} rows */
function showTable(id, headings, rows, footer = "") {
  if (!rows.length) return updateElement(id, createElement("small", {}, "none"));
  const head = createElement("tr", {}, ...headings.map((heading) => createElement("th", {}, heading)));
  const body = rows.map((cells) =>
    createElement("tr", {}, ...cells.map((cell, index) => createElement("td", { "data-label": headings[index] }, cell))));
  updateElement(id, createElement("table", {}, head, ...body), createElement("small", {}, footer));
}

/**
 * @param {string} title @param {Format} format @param {HistoryBucket[]} seconds
 * @param {[field: string, name: string, colour: string][]} lines
 * @param {boolean} omitsZeros Whether zero means that a second has no data.
 */
function createChart(title, format, seconds, lines, omitsZeros = false) {
  const highest = Math.max(...lines.flatMap(([field]) => seconds.map((second) => second[field] ?? 0)));
  const power = 10 ** Math.floor(Math.log10(highest || 1));
  const axisMax = power * ([1, 2, 4, 6].find((step) => step * power >= highest) ?? 10);
  const left = 50;
  const right = 376;
  const plotTop = 8;
  const plotBottom = 112;
  const grid = [0, 0.5, 1].flatMap((fraction) => {
    const y = plotBottom - fraction * (plotBottom - plotTop);
    const label = createElement("svg:text", { x: left - 6, y: y + 4, "text-anchor": "end" }, format(fraction * axisMax));
    return [createElement("svg:path", { d: `M${left} ${y}H${right}` }), label];
  });
  // The first line is drawn last, on top.
  const traces = [...lines].reverse().flatMap(([field, , colour]) => {
    /** @type {string[][]} */
    const segments = [[]];
    for (const [index, second] of seconds.entries()) {
      const value = second[field] ?? 0;
      const x = left + (index / (seconds.length - 1)) * (right - left);
      const y = plotBottom - (value / axisMax) * (plotBottom - plotTop);
      if (second.second < 0 || (omitsZeros && !value)) segments.push([]);
      else segments[segments.length - 1].push(`${x.toFixed(1)},${y.toFixed(1)}`);
    }
    // A line from a point to itself is drawn as a dot.
    return segments.filter((points) => points.length).map((points) => createElement("svg:polyline", points.length > 1
      ? { class: colour, points: points.join(" ") }
      : { class: `${colour} isolated`, points: `${points[0]} ${points[0]}` }));
  });
  const axisLabels = [
    createElement("svg:text", { x: left, y: plotBottom + 15 }, `${formatDuration(seconds.length)} ago`),
    createElement("svg:text", { x: right, y: plotBottom + 15, "text-anchor": "end" }, "now"),
  ];
  const legend = lines.map(([, name, colour]) => createElement("span", { class: colour }, name));
  const svg = createElement("svg:svg", { viewBox: "0 0 380 130", role: "img", "aria-label": title }, ...grid, ...traces, ...axisLabels);
  return createElement("figure", {}, createElement("figcaption", {}, createElement("b", {}, title), ...legend), svg);
}

/** Returns the completed seconds, adding the idle ones that the server omits. @param {Status} status */
function listCompletedSeconds({ history, uptime_seconds }) {
  const now = Math.floor(uptime_seconds);
  const buckets = new Map(history.map((bucket) => [bucket.second, bucket]));
  const length = Math.min(Math.max(now, 30), 300);
  return Array.from({ length }, (_, index) => buckets.get(now - length + index) ?? { second: now - length + index });
}

/** @param {Status} status @param {HistoryBucket[]} seconds */
function showPipeline({ now, phases, pool }, seconds) {
  const { ok = 0, failed = 0, refused = 0 } = seconds[seconds.length - 1];
  /** @param {string} name @param {number} value @param {string} note */
  const createStage = (name, value, note, colour = "", noteColour = "") =>
    createElement("li", {}, name, createElement("b", { class: colour }, formatCount(value)), createElement("small", { class: noteColour }, note));
  const orphanedText = phases.outlived ? `; ${formatCount(phases.outlived)} outlived` : "";
  const refusedFraction = refused / (ok + failed + refused || 1);
  updateElement(
    "pipeline",
    createStage("Connections", now.connections, `${formatCount(now.in_flight)} calls; ${formatCount(now.long_lived)} long-lived`),
    createStage("Refused per second", refused, `${(100 * refusedFraction).toFixed(1)}% of calls`, refused ? "orange" : ""),
    createStage("Queued", phases.queued, `oldest ${formatDuration(phases.oldest_queued_seconds)}`),
    createStage("Running", phases.running, `${formatCount(pool.threads)} threads; ${formatCount(phases.waiting)} awaiting`),
    createStage("Held", phases.held, `oldest ${formatDuration(phases.oldest_hold_seconds)}${orphanedText}`, "", orphanedText ? "orange" : ""),
    createStage("OK per second", ok, `${formatCount(failed)} failed`, "green", failed ? "red" : ""),
  );
}

/** Says why calls are refused or delayed, and which method and caller are most affected. @param {Status} status */
function showDiagnosis({ diagnosis, reasons, methods, phases, now }) {
  if (!diagnosis) return updateElement("diagnosis");
  const { overloaded, symptom, reason, method, caller } = diagnosis;
  const { per_second: refused, description } = reasons[reason];
  const callRate = methods.reduce((sum, { calls_per_second }) => sum + calls_per_second, 0);
  const effect = {
    refused: `Refusing ${formatCount(refused)} per second (${formatCount((100 * refused) / callRate)}% of calls) as ${reason}`,
    delayed: `Calls have been queued for up to ${formatDuration(phases.oldest_queued_seconds)}`,
    accumulating: `${formatCount(now.in_flight)} calls are in flight and their number is growing`,
  }[symptom];
  updateElement("diagnosis", createElement(
    "p", { class: overloaded ? "red" : "orange" },
    createElement("b", {}, description), ` ${effect}, mostly to `, createElement("b", {}, createName(method)),
    ...(caller === null ? [] : [" and from ", createElement("b", {}, caller)]), ".",
  ));
}

/** @param {Status} status */
function showCallers({ callers, caller_count }) {
  showTable("callers", ["Caller", "Calls/s", "Refused/s", "Delayed", "In flight", "Load", "Priority"], callers.map((caller) => [
    caller.name, formatCount(caller.calls_per_second), createErrorCount(caller.refused_per_second, "orange"),
    createErrorCount(caller.delayed, "orange"), formatCount(caller.in_flight), `${(100 * caller.share).toFixed(1)}%`, PRIORITIES[caller.level],
  ]), formatOmitted(caller_count - callers.length, "caller"));
}

/** @param {Status} status */
function showRefusals({ reasons, refusals }) {
  const rows = Object.entries(reasons).filter(([reason]) => refusals[reason] > 0);
  rows.sort(([, left], [, right]) => right.per_second - left.per_second);
  showTable("refusals", ["Reason", "Refused/s", "Since start"], rows.map(([reason, { per_second, description }]) => [
    createElement("span", {}, reason, createElement("small", {}, description)), createErrorCount(per_second, "orange"), formatCount(refusals[reason]),
  ]));
}

/** Lists the methods with the most errors first, then the busiest. @param {Status} status */
function showMethods({ methods, method_limits }) {
  methods.sort((left, right) => right.failed_per_second - left.failed_per_second || right.calls_per_second - left.calls_per_second);
  showTable("methods", ["Method", "Calls/s", "Refused/s", "Failed/s", "Limit", ...PHASES], methods.slice(0, MAX_METHODS_SHOWN).map((method) => [
    createName(method.name), formatCount(method.calls_per_second), createErrorCount(method.refused_per_second, "orange"),
    // Rounding removes the floating-point error of the difference.
    createErrorCount(Math.round((method.failed_per_second - method.refused_per_second) * 100) / 100, "red"),
    Object.hasOwn(method_limits, method.name) ? formatCount(method_limits[method.name]) : "–",
    ...PHASES.map((phase) => method.seconds[phase.toLowerCase()].map(formatDuration).join(" / ")),
  ]), formatOmitted(methods.length - MAX_METHODS_SHOWN, "method"));
}

/** Lists a call's holds, with one line for all that have the same name and source. @param {Call} call */
function formatHolds({ holds, hold_count }) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const line of holds.map((hold) => `${hold.name || "hold"} at ${hold.source}`)) counts.set(line, (counts.get(line) ?? 0) + 1);
  const shown = [...counts].slice(0, MAX_HOLD_LINES_SHOWN);
  const omitted = formatOmitted(shown.reduce((rest, [, count]) => rest - count, hold_count), "hold");
  return [...shown.map(([line, count]) => (count > 1 ? `${count} × ${line}` : line)), omitted].join("\n").trim() || "–";
}

/** @param {OldestCalls} oldestCalls */
function showCalls({ calls, call_count }) {
  showTable("calls", ["Method", "Age", "Phase", "Caller", "Trace", "Open holds"], calls.slice(0, MAX_CALLS_SHOWN).map((call) => [
    createName(call.method), formatDuration(call.age_seconds), call.phase + (call.caller_has_left ? ", cancelled" : ""), call.caller,
    call.trace_id ?? "–", formatHolds(call),
  ]), formatOmitted(call_count - MAX_CALLS_SHOWN, "call"));
}

/** @param {Status} status @param {OldestCalls} oldestCalls */
function renderPage(status, oldestCalls) {
  const { pool } = status;
  const seconds = listCompletedSeconds(status);
  showDiagnosis(status);
  showPipeline(status, seconds);
  updateElement(
    "charts",
    createChart("Calls per second", formatCount, seconds, [["ok", "OK", "green"], ["refused", "refused", "orange"], ["failed", "failed", "red"]]),
    createChart("Latency", formatDuration, seconds, [["mean_seconds", "mean", "blue"], ["max_seconds", "slowest", "orange"]], true),
    createChart("Peak depth", formatCount, seconds, [["peak_in_flight", "in flight", "blue"], ["peak_queued", "queued", "orange"]]),
  );
  showCallers(status);
  showRefusals(status);
  showMethods(status);
  showCalls(oldestCalls);
  showTable("connections", ["Peer", "Age", "Calls", "Bytes"], status.connections.map((connection) => [
    connection.peer, formatDuration(connection.age_seconds), formatCount(connection.calls), formatCount(connection.buffered_bytes),
  ]), formatOmitted(status.now.connections - status.connections.length, "connection"));
  showTable("pool", ["Metric", "Value"], [
    ["Time computing", formatDuration(pool.cpu_seconds)],
    ["Time blocked", formatDuration(pool.blocked_seconds)],
    ["Blocked ÷ computing, recent", pool.blocked_per_cpu.toFixed(2)],
    [`${pool.cores} cores × (1 + ratio)`, (pool.cores * (1 + pool.blocked_per_cpu)).toFixed(1)],
    ["Target concurrency", `${pool.target}, of at most ${pool.max_threads}`],
    ["Threads", String(pool.threads)],
  ]);
  showTable("settings", ["Setting", "Value"], Object.entries(status.settings).map(([name, value]) => [
    name, [value ?? "none"].flat().join("\n") || "none",
  ]));
}

/** Updates the header and the title, even if they are selected.
 * @param {string} colour @param {string} state @param {string} detail */
function showState(colour, state, detail) {
  document.title = `${state} · Raincheck`;
  document.getElementById("state")?.setAttribute("class", colour);
  for (const [id, text] of [["state", state], ["state-detail", detail]]) {
    const element = document.getElementById(id);
    if (element && element.textContent !== text) element.textContent = text;
  }
}

async function refreshPage() {
  // Without a timeout, an unresponsive server would still be shown as serving.
  const signal = AbortSignal.timeout(FETCH_TIMEOUT_MILLIS);
  const fetchJson = async (/** @type {string} */ path) => (await fetch(path, { signal })).json();
  /** @type {[Status, OldestCalls] | null} */
  const responses = await Promise.all([fetchJson("status.json"), fetchJson("calls")]).catch(() => null);
  document.querySelector("main")?.classList.toggle("stale", !responses);
  if (!responses) {
    const age = formatDuration(Math.ceil((Date.now() - lastResponseAt.getTime()) / 1000));
    return showState("red", `Unreachable since ${lastResponseAt.toLocaleTimeString()}`, `the data below is ${age} old`);
  }
  lastResponseAt = new Date();
  const [status, oldestCalls] = responses;
  const uptime = `up ${formatDuration(status.uptime_seconds)}`;
  if (!status.serving) showState("orange", "Not ready", uptime);
  else if (status.diagnosis?.overloaded) showState("red", "Overloaded", uptime);
  else showState("green", "Serving", uptime);
  renderPage(status, oldestCalls);
}

document.addEventListener("selectionchange", updatePausedMarks);

// One refresh at a time, so that requests to a slow server do not accumulate.
for (let isFirst = true; ; isFirst = false) {
  const interval = new Promise((resolve) => setTimeout(resolve, 1000));
  if (isFirst || !document.hidden) await refreshPage().catch(reportError);
  await interval;
}

export {};
