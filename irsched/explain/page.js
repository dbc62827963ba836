// Fills the page from the data, one graph at a time.

const data = JSON.parse(byId("data").textContent);
const chart = new Chart(document.querySelector("canvas"), byId("tip"), tooltip);
const showButton = (steps) => button("Show", () => chart.focus(steps));
let notes; // for each step of the graph in view: its wait, and the remarks on it

function reasonText({ cause, evidence }) {
  return element(
    "div",
    `${cause.text}.`,
    element("small", evidence, " ", element("i", cause.advice)),
  );
}

function shareText({ cause, ns, evidence }) {
  return element(
    "div",
    element("b", `${duration(ns)}: `),
    `${cause.text}.`,
    element("small", evidence),
  );
}

function tooltip(track, span) {
  const { wait, remarks = [] } = (track === chart.graph.after && notes.get(span.step)) || {};
  return [
    element("div", element("b", span.name), " ", sourceLine(span.source)),
    element("div", `${duration(span.end - span.begin)}, from ${duration(span.begin)}`),
    element("small", wait?.context || span.detail),
    ...(wait?.reasons ?? []).map(shareText),
    ...remarks.map((text) => element("small", text)),
  ];
}

function figures({ before, after, cap, compute_ns, lower_bound_ns, measured }) {
  const figure = (title, value, note) =>
    element("div", element("small", title), element("b", value), element("small", note));
  const earlier = before.title.toLowerCase();
  const onLink = after.spans.reduce(
    (ns, x) => ns + (x.kind === "transfer" ? x.end - x.begin : 0),
    0,
  );
  return [
    figure("Predicted time", duration(after.step_ns), `${duration(before.step_ns)} ${earlier}`),
    measured &&
      figure(
        "Measured time",
        duration(measured.track.step_ns),
        `${duration(measured.track.exposed_ns)} exposed`,
      ),
    figure(
      "Lost to communication",
      duration(Math.max(0, after.step_ns - compute_ns)),
      `${duration(after.exposed_ns)} of it exposed`,
    ),
    figure("Link busy", percent(onLink, after.step_ns), `${duration(onLink)} of transfers`),
    figure("Lower bound", duration(lower_bound_ns), "no order can be faster"),
    figure(
      "Peak memory",
      size(after.peak_bytes),
      cap ? `the ${cap.exact ? "" : "assumed "}cap is ${size(cap.bytes)}` : "no cap was applied",
    ),
  ].filter(Boolean);
}

function findingBody({ reasons, waits, steps }) {
  const waitCells = (wait) => [
    duration(wait.ns),
    wait.context,
    element("div", ...wait.reasons.map(shareText)),
    showButton([wait.step]),
  ];
  const causeCells = (x) => [duration(x.ns), reasonText(x), x === reasons[0] && showButton(steps)];
  const body = element(
    "div",
    table(["#Cost", "Why, with the worst case", "#"], reasons, causeCells, 20),
  );
  if (waits.length) {
    const longest = element(
      "span.faint",
      `The longest is ${duration(waits[0].ns)}: ${waits[0].context}.`,
    );
    const summary = element("summary", element("span", `Each wait (${waits.length})`), longest);
    body.append(
      element("details", summary, table(["#Exposed", "Which one", "Why", "#"], waits, waitCells)),
    );
  }
  return body;
}

function findingEntry(graph, finding, n) {
  const { cost_ns, exposed_ns } = finding;
  const part = (kind, ns) => {
    const node = element(`span.${kind}`);
    node.style.width = percent(ns, graph.findings[0].cost_ns);
    return node;
  };
  const entry = element(
    "details",
    element(
      "summary",
      element("b.cost", duration(cost_ns)),
      element("span.bar", part("wait", exposed_ns), part("transfer", cost_ns - exposed_ns)),
      element("b", finding.name),
      sourceLine(finding.source),
      element(
        "span.faint",
        `${percent(cost_ns, graph.after.step_ns)} of the graph's time; ${finding.detail}`,
      ),
    ),
  );
  const fill = () => {
    if (entry.children.length === 1)
      entry.append(cost_ns ? findingBody(finding) : element("div", "It is hidden."));
  };
  entry.ontoggle = fill;
  entry.open = n < 2 && cost_ns > 0;
  if (entry.open) fill();
  return entry;
}

function section(title, lead, ...contents) {
  return element("section", element("h2", title), element("p.faint", lead), ...contents);
}

function findings(graph) {
  const list = element("div");
  const more = paged(list, graph.findings, (x, n) => findingEntry(graph, x, n), 10);
  const lead =
    "The time that the GPU waits for it, plus what the work beside it loses. Chunks and repeats of one line count together.";
  return section(
    "What each collective costs",
    graph.findings.length ? lead : "There are none.",
    list,
    more,
  );
}

function remarks(title, entries) {
  const cells = (x) => [
    duration(x.ns),
    `${x.steps.length}`,
    x.name,
    sourceLine(x.source),
    x.text,
    showButton(x.steps),
  ];
  if (!entries.length) return section(title, "There are none.");
  return section(
    title,
    "",
    table(["#Run time", "#Steps", "Step", "Source", "Why", "#"], entries, cells),
  );
}

function comparison({ track, idle_ns, rows }) {
  const cells = (x) => [
    duration(x.predicted_ns),
    duration(x.measured_ns),
    x.predicted_ns ? `${(x.measured_ns / x.predicted_ns).toFixed(2)}×` : "",
    `${x.steps.length}`,
    x.name,
    sourceLine(x.source),
    showButton(x.steps),
  ];
  return section(
    "Predicted against measured",
    `${track.note} For ${duration(idle_ns)} nothing runs, which the prediction leaves out. The largest differences come first.`,
    table(["#Predicted", "#Measured", "#Ratio", "#Steps", "Step", "Source", "#"], rows, cells),
  );
}

function about({ name, costs, before, after, cap }) {
  const line = (title, text) => element("p", element("b", `${title}. `), text);
  return section(
    "How to read this",
    `This is the graph @${name}. ${costs}`,
    ...[before, after].map((track) => line(track.title, track.note)),
    line(
      "Memory",
      `It counts from what is held at the call, so freed inputs can take it below 0. ${cap?.note ?? ""}`,
    ),
  );
}

function show(graph) {
  notes = new Map();
  const note = (step) => notes.get(step) ?? notes.set(step, { remarks: [] }).get(step);
  for (const wait of graph.findings.flatMap((x) => x.waits)) note(wait.step).wait = wait;
  for (const { steps, text } of [...graph.copies, ...graph.refusals]) {
    for (const step of steps) note(step).remarks.push(text);
  }
  tabs.forEach((tab, n) => tab.setAttribute("aria-pressed", data.graphs[n] === graph));
  byId("figures").replaceChildren(...figures(graph));
  byId("lists").replaceChildren(
    findings(graph),
    graph.measured ? comparison(graph.measured) : "",
    remarks("Copies that stay", graph.copies),
    remarks("Refused fusions", graph.refusals),
    about(graph),
  );
  chart.show(graph);
  chart.draw();
}

const tabs = data.graphs.map((x) =>
  button(`${x.name}: ${duration(x.after.step_ns)}`, () => show(x)),
);
const worstCost = (graph) => graph.findings[0]?.cost_ns ?? 0;
if (tabs.length > 1) byId("graphs").append(...tabs);
[byId("verdict").textContent, byId("why").textContent] = data.verdict;
document.title = `${data.graphs.map((x) => x.name).join(", ")}: irsched-explain`;
byId("zoom-in").onclick = () => chart.zoom(0.5);
byId("zoom-out").onclick = () => chart.zoom(2);
byId("reset").onclick = () => chart.reset();
show(data.graphs.reduce((worst, x) => (worstCost(x) > worstCost(worst) ? x : worst)));
