// The list of cases and the slice viewer. Names from the data are only ever set as text.

const byId = (id) => document.getElementById(id);
const sets = JSON.parse(byId("data").textContent);
const SWITCHES = { p: "show-prediction", r: "show-reference", z: "zoom" };
const STATUS = { unrecognized: "refused", error: "error" };
const MEAN = 0, MARGIN = 1, STRUCTURES = 2; // These are indices into the list of sort orders.
const WHEEL_PX = 40;

let set, cases, current;
let slices = [];
let isolated = null; // This is a structure's name while only that structure is shown.
let wheelPx = 0;

function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function path(attributes, name) {
  const element = document.createElementNS(byId("canvas").namespaceURI, "path");
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.dataset.name = name;
  return element;
}

// Masks

/** Return each structure's prediction and reference, as spans [y, first x, last x + 1]. */
async function decodeMasks(text, width) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return (await new Response(stream).json()).map((pair) => pair.map((coded) => spansOf(coded, width)));
}

function spansOf(coded, width) {
  const spans = [], lengths = [0, 0];
  let start = 0;
  coded.forEach((change, turn) => {
    const stop = start + (lengths[turn % 2] += change);
    for (let y = Math.floor(start / width); turn % 2 && y * width < stop; y++) {
      spans.push([y, Math.max(start - y * width, 0), Math.min(stop - y * width, width)]);
    }
    start = stop;
  });
  return spans;
}

const area = (spans) => spans.reduce((sum, [, from, to]) => sum + to - from, 0);
const filled = (spans) => spans.map(([y, from, to]) => `M${from} ${y}H${to}v1H${from}z`).join("");

/** Return the SVG path of a mask's outline. Between two rows, it runs from each end of a span in either row to the next end. */
function outlined(spans) {
  const ends = new Map();
  let d = "";
  for (const [y, from, to] of spans) {
    d += `M${from} ${y}v1M${to} ${y}v1`;
    for (const line of [y, y + 1]) ends.set(line, [...(ends.get(line) ?? []), from, to]);
  }
  for (const [y, xs] of ends) {
    xs.sort((a, b) => a - b);
    for (let i = 0; i < xs.length; i += 2) if (xs[i] < xs[i + 1]) d += `M${xs[i]} ${y}H${xs[i + 1]}`;
  }
  return d;
}

/** Return the visible structures of one slice, each with its name, colour, prediction and reference. */
function shownIn(slice) {
  return current.rows
    .map(([name, colour], row) => ({ name, colour, predicted: slice.masks[row][0], reference: slice.masks[row][1] ?? [] }))
    .filter(({ name }) => isolated === null || name === isolated);
}

// The slice

/** Return left, top, right and bottom: the whole grid or, when zoomed, the structures' bounding box over all slices. */
function viewBounds([width, height]) {
  let [left, top, right, bottom] = [width, height, 0, 0];
  for (const { predicted, reference } of byId("zoom").checked ? slices.flatMap(shownIn) : []) {
    for (const [y, from, to] of [...predicted, ...reference]) {
      [left, top, right, bottom] = [Math.min(left, from), Math.min(top, y), Math.max(right, to), Math.max(bottom, y + 1)];
    }
  }
  const margin = Math.max(width, height) / 16;
  return right ? [left - margin, top - margin, right + margin, bottom + margin] : [0, 0, width, height];
}

function paint() {
  const slice = slices[byId("slider").valueAsNumber];
  byId("canvas").toggleAttribute("hidden", !slice);
  byId("caption").textContent = slice?.caption ?? "";
  if (!slice) return;
  const { grid, aspect } = current.stack;
  const stretch = (aspect * grid[1]) / grid[0];
  const [left, top, right, bottom] = viewBounds(grid);
  byId("canvas").setAttribute("viewBox", [left * stretch, top, (right - left) * stretch, bottom - top].join(" "));
  byId("grid").setAttribute("transform", `scale(${stretch} 1)`);
  byId("slice").setAttribute("width", grid[0]);
  byId("slice").setAttribute("height", grid[1]);
  byId("slice").setAttribute("href", `data:image/webp;base64,${slice.image}`);
  byId("slider").ariaValueText = slice.caption;
  const largestFirst = (kind) =>
    shownIn(slice).filter((each) => each[kind].length).sort((a, b) => area(b[kind]) - area(a[kind]));
  byId("references").replaceChildren(
    ...largestFirst("reference").map(({ name, colour, reference }) => path({ d: filled(reference), fill: colour }, name)),
  );
  byId("predictions").replaceChildren(
    ...largestFirst("predicted").flatMap(({ name, colour, predicted }) => [
      path({ d: filled(predicted), class: "area" }, name),
      path({ d: outlined(predicted), class: "halo" }, name),
      path({ d: outlined(predicted), stroke: colour }, name),
    ]),
  );
  byId("references").toggleAttribute("hidden", !byId(SWITCHES.r).checked);
  byId("predictions").toggleAttribute("hidden", !byId(SWITCHES.p).checked);
}

function moveSlice(by) {
  byId("slider").value = byId("slider").valueAsNumber + by;
  paint();
}

/** Show only this structure, on the slice where it is largest. With null, show all structures again. */
function isolate(name) {
  isolated = name;
  for (const button of byId("rows").querySelectorAll("button")) button.ariaPressed = button.textContent === name;
  const areas = slices.map((slice) => area(shownIn(slice).flatMap((each) => [...each.predicted, ...each.reference])));
  if (name !== null && Math.max(...areas) > 0) byId("slider").value = areas.indexOf(Math.max(...areas));
  paint();
}

// One case

function describe() {
  const { name, message, columns, rows, experts, distances, margin, stack } = current;
  byId("case-name").textContent = name;
  byId("message").textContent = message;
  byId("message").hidden = !message;
  byId("rows").hidden = byId("hint").hidden = !rows.length;
  byId("rows").tHead.replaceChildren(html("tr", {}, ...["structure", ...columns].map((text) => html("th", {}, text))));
  byId("rows").tBodies[0].replaceChildren(
    ...rows.map(([structure, colour, , cells]) => {
      const swatch = html("i", { className: "swatch" });
      swatch.style.background = colour;
      const onclick = () => isolate(isolated === structure ? null : structure);
      const button = html("button", { onclick, title: structure }, swatch, html("bdi", {}, structure));
      return html("tr", {}, html("th", { scope: "row" }, button), ...cells.map((text) => html("td", {}, text)));
    }),
  );
  const route = {
    "Segmented by": experts.join(", "),
    Margin: margin?.toFixed(2),
    Distances: Object.entries(distances).map((pair) => pair.join(" ")).join(", "),
  };
  byId("route").replaceChildren(
    ...Object.entries(route).flatMap(([term, text]) => (text ? [html("dt", {}, term), html("dd", {}, text)] : [])),
  );
  for (const side of [0, 1, 2, 3]) byId(`side-${side}`).textContent = stack?.sides[side] ?? "";
  byId("kept").textContent = stack?.slices.length < stack?.count ? `This file has ${stack.slices.length} of the ${stack.count} slices.` : "";
}

async function openCase(index) {
  const chosen = cases[index], list = byId("list");
  if (!chosen) return;
  current = chosen;
  slices = [];
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const item = list.children[index];
  item.firstChild.ariaCurrent = true;
  if (list.contains(document.activeElement)) item.firstChild.focus({ preventScroll: true });
  list.scrollTop = Math.min(Math.max(list.scrollTop, item.offsetTop + item.offsetHeight - list.clientHeight), item.offsetTop);
  describe();
  byId("viewer").ariaBusy = true;
  const opened = await Promise.all(
    (chosen.stack?.slices ?? []).map(async (slice) => ({ ...slice, masks: await decodeMasks(slice.masks, chosen.stack.grid[0]) })),
  );
  if (current !== chosen) return;
  slices = [...opened].sort((a, b) => a.index - b.index);
  byId("slider").max = Math.max(slices.length - 1, 0);
  byId("slider").value = slices.indexOf(opened[0]);
  byId("slider").hidden = slices.length < 2;
  isolate(chosen.rows.some(([name]) => name === isolated) ? isolated : null);
  byId("viewer").ariaBusy = false;
}

// The list

function listCases() {
  const order = byId("order").selectedIndex;
  isolated = set.structures[order - STRUCTURES] ?? null;
  const value = (each) =>
    order === MEAN ? each.mean : order === MARGIN ? each.margin : each.rows.find(([name]) => name === isolated)?.[2];
  const decimals = set.isLabelled && order !== MARGIN ? 1 : 2;
  const rank = (each) => value(each) ?? Number.MAX_VALUE;
  cases = [...set.cases].sort((a, b) => (a.status === "ok") - (b.status === "ok") || rank(a) - rank(b));
  byId("list").replaceChildren(
    ...cases.map((each, index) => {
      const status = STATUS[each.status];
      const number = html("span", { className: status ? "warning" : "" }, status ?? value(each)?.toFixed(decimals) ?? "–");
      const properties = { onclick: () => openCase(index), title: each.name, tabIndex: -1 };
      return html("li", {}, html("button", properties, html("bdi", {}, each.name), number));
    }),
  );
  openCase(0);
}

function openSet(number, order = MEAN) {
  set = sets[number];
  byId("set").selectedIndex = number;
  const orders = [set.isLabelled ? "mean Dice" : "mean quality", "routing margin", ...set.structures];
  byId("order").replaceChildren(...orders.map((text) => new Option(text)));
  byId("order").selectedIndex = order;
  byId(SWITCHES.r).parentElement.hidden = !set.isLabelled;
  listCases();
}

// Keyboard and mouse

const KEYS = {
  ArrowLeft: () => moveSlice(-1),
  ArrowRight: () => moveSlice(1),
  Home: () => moveSlice(-slices.length),
  End: () => moveSlice(slices.length),
  ArrowUp: () => openCase(cases.indexOf(current) - 1),
  ArrowDown: () => openCase(cases.indexOf(current) + 1),
  Escape: () => isolate(null),
};

byId("viewer").addEventListener("keydown", (event) => {
  const toggled = SWITCHES[event.key.toLowerCase()];
  const action = toggled ? () => byId(toggled).click() : KEYS[event.key];
  if (!action || event.target.matches("select") || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // The table's buttons are replaced when the case changes, which would lose the focus.
  if (byId("rows").contains(event.target)) byId("stage").focus({ preventScroll: true });
  action();
});

byId("stage").addEventListener("wheel", (event) => {
  if (slices.length < 2 || event.ctrlKey) return;
  event.preventDefault();
  wheelPx += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_PX : event.deltaY;
  if (Math.abs(wheelPx) < WHEEL_PX) return;
  moveSlice(Math.sign(wheelPx));
  wheelPx = 0;
});

byId("stage").onpointermove = (event) => (byId("pointed").textContent = event.target.dataset.name ?? "");
byId("stage").onpointerleave = () => (byId("pointed").textContent = "");
byId("set").onchange = () => openSet(byId("set").selectedIndex);
byId("order").onchange = listCases;
for (const id of ["slider", ...Object.values(SWITCHES)]) byId(id).oninput = paint;
for (const link of document.querySelectorAll("[data-set]")) {
  link.onclick = (event) => {
    const { set: number, structure, order } = link.dataset;
    const index = sets[number].structures.indexOf(structure);
    event.preventDefault();
    openSet(number, order ? MARGIN : index < 0 ? MEAN : STRUCTURES + index);
    byId("cases").scrollIntoView();
    byId("stage").focus({ preventScroll: true });
  };
}

byId("set").replaceChildren(...sets.map(({ name }) => new Option(name)));
openSet(0);
