// The panel beside the map: the list of stages, a core's memory map, or what crosses a link.
// `go` has the explorer's `select(place)`, `visit(place)` and `frame(box)`.

const ARROWS = ["→", "←", "↓", "↑"];
const placeName = ({ wafer, x, y }) => `(${x}, ${y})${floor.wafers > 1 ? ` on wafer ${wafer}` : ""}`;

/** The first column holds words, and the others numbers. A cell is a string, or a list of nodes. */
function table(id, heads, rows) {
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, i) => element(tag, { className: i ? "n" : "" }, ...[cell].flat())));
  return element("table", { id }, row("th", heads), ...rows.map((cells) => row("td", cells)));
}

function showSelection(selection, go) {
  const panel = !selection ? stagesPanel : selection.direction === undefined ? corePanel : linkPanel;
  byId("inspector").replaceChildren(...panel(selection, go));
}

function heading(words, go) {
  return element(
    "h2",
    {},
    element("span", { id: "selected" }, words),
    action(() => go.select(null), "All stages"),
  );
}

function stagesPanel(_, go) {
  const rows = floor.stages.map((stage, index) => [
    [action(() => go.frame(stage), swatch(stageColour(index)), floor.labels[index])],
    `${stage.width} × ${stage.height}`,
    percent(stage.used_bytes / floor.sram_bytes),
    duration(stage.busy_cycles),
  ]);
  return [
    element("h2", {}, "Stages"),
    element(
      "p",
      { className: "ends" },
      "Scroll to zoom and drag to move. Click a core for its memory, or an arrow between cores for its traffic.",
    ),
    table("stages", ["", "cores", "SRAM", "busy"], rows),
  ];
}

function corePanel(core, go) {
  const index = stageAt(core),
    stage = floor.stages[index];
  const links = DIRECTIONS.map((_, direction) => ({ ...core, direction })).filter((link) => onMesh(farEnd(link)));
  const linkButton = (link) => action(() => go.visit(link), `${ARROWS[link.direction]} ${size(crossing(link).bytes)}`);
  const leaving = element(
    "p",
    { className: "ends" },
    element("span", { className: "row" }, "Links that leave it:"),
    ...links.map(linkButton),
  );
  const title = heading(`Core ${placeName(core)}`, go);
  if (!stage)
    return [title, element("p", {}, "No stage uses this core. Its router may still pass messages on."), leaving];

  const uses = usesOf(stage).filter(([, bytes]) => bytes);
  const part = ([use, bytes]) => element("i", { style: `flex:${bytes};background:${palette.uses[use]}` });
  const rows = memoryOf(index, core).map((block) => [
    [
      swatch(palette.uses[block.use]),
      element("span", {}, block.name),
      element("small", {}, `${block.holds} ${block.dtype && `(${block.dtype})`}`.trim()),
    ],
    whole(block.address),
    whole(block.bytes),
  ]);
  rows.push([
    [swatch(palette.uses.free), element("span", {}, "free")],
    "",
    whole(scene.memory.stages[index].free_bytes),
  ]);
  return [
    title,
    element("p", {}, `Stage ${index}: ${stage.name}`),
    element("div", { className: "stack" }, ...uses.map(part)),
    element(
      "p",
      { className: "ends" },
      ...uses.map(([use, bytes]) => element("span", {}, swatch(palette.uses[use]), `${useName(use)} ${size(bytes)}`)),
    ),
    leaving,
    table("memory", ["holds", "address", "bytes"], rows),
    element("p", { className: "note" }, "Buffers that are never live together share addresses."),
  ];
}

function linkPanel(link, go) {
  const { bytes, terms } = crossing(link),
    end = farEnd(link),
    most = scene.traffic.max_link_bytes;
  const total = element("b", { id: "link-bytes" }, whole(bytes));
  const visit = (place, words) => action(() => go.visit(place), words);
  return [
    heading(`Link ${placeName(link)} towards ${DIRECTIONS[link.direction]}`, go),
    element(
      "p",
      {},
      total,
      ` B cross it, ${percent(bytes / (most || 1))} of the busiest link's load. `,
      element("span", { className: "basis" }, "modelled"),
    ),
    table(
      "terms",
      ["what crosses", "bytes", "share"],
      terms.map(([name, part]) => [name, whole(part), percent(part / (bytes || 1))]),
    ),
    element(
      "p",
      { className: "ends" },
      visit({ ...link, direction: undefined }, "Its sender"),
      visit(end, "Its receiver"),
      visit({ ...end, direction: link.direction ^ 1 }, "The way back"),
    ),
  ];
}

/** The tooltip's lines. */
function hoverText(place) {
  if (place.direction !== undefined)
    return `link ${placeName(place)} ${DIRECTIONS[place.direction]}\n${whole(crossing(place).bytes)} B`;
  return `core ${placeName(place)}\n${floor.stages[stageAt(place)]?.name ?? "unused"}`;
}
