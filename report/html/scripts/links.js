// The load on links, added up from the scene's terms (scene/links.py).
// A box is { wafer, x, y, width, height } in cores, and a link is { wafer, x, y, direction }.

const DIRECTIONS = ["+x", "-x", "+y", "-y"];
const HEADINGS = [
  [1, 0],
  [-1, 0],
  [0, 1],
  [0, -1],
];

const isEven = (flow) => flow.crossings.shape[1] === 1 && !flow.only;

/** The flows of a stage along one axis that are alike on all its lines, as one flow, which is quicker to paint. */
function summed(flows, alongX) {
  const alike = flows.filter((flow) => flow.along_x === alongX && isEven(flow));
  if (!alike.length) return [];
  const { shape } = alike[0].crossings;
  const values = new Float64Array(2 * shape[2]);
  for (const flow of alike) flow.crossings.values.forEach((count, i) => (values[i] += count * flow.bytes));
  return [{ along_x: alongX, bytes: 1, crossings: { shape, values } }];
}

/** One of a stage's lines of cores, as a box. */
function lineOf({ wafer, x, y, width, height }, alongX, line) {
  return alongX ? { wafer, x, y: y + line, width, height: 1 } : { wafer, x: x + line, y, width: 1, height };
}

function addFlow(loads, box, stage, { along_x, bytes, crossings, only }) {
  if (only) {
    for (const line of only) addFlow(loads, box, lineOf(stage, along_x, line), { along_x, bytes, crossings });
    return;
  }
  const {
    shape: [, lines, cores],
    values,
  } = crossings;
  const left = Math.max(box.x, stage.x),
    right = Math.min(box.x + box.width, stage.x + stage.width);
  const top = Math.max(box.y, stage.y),
    bottom = Math.min(box.y + box.height, stage.y + stage.height);
  const nextLine = lines === 1 ? 0 : cores;
  const [strideX, strideY] = along_x ? [1, nextLine] : [nextLine, 1];
  for (let way = 0; way < 2; way++) {
    const plane = loads[along_x ? way : 2 + way];
    for (let y = top; y < bottom; y++) {
      const from = way * lines * cores + (y - stage.y) * strideY - stage.x * strideX;
      const to = (y - box.y) * box.width - box.x;
      for (let x = left; x < right; x++) plane[to + x] += values[from + x * strideX] * bytes;
    }
  }
}

/** Calls `visit(direction, line, start, stop, wavelets)` for every straight run, in order of direction, line and start. */
function eachRun(legs, visit) {
  const [direction, line, start, stop, wavelets] = ["direction", "line", "start", "stop", "wavelets"].map(
    (key) => legs[key].values,
  );
  for (let i = 0; i < line.length; i++) visit(direction[i], line[i], start[i], stop[i], wavelets[i]);
}

function addTransfer(loads, box, transfer) {
  for (const legs of transfer.legs.filter((each) => each.wafer === box.wafer)) {
    eachRun(legs, (direction, line, start, stop, wavelets) => {
      const alongX = direction < 2,
        plane = loads[direction];
      const offset = line - (alongX ? box.y : box.x),
        first = alongX ? box.x : box.y;
      if (offset < 0 || offset >= (alongX ? box.height : box.width)) return;
      const end = Math.min(stop - first, alongX ? box.width : box.height);
      const base = alongX ? offset * box.width : offset,
        stride = alongX ? 1 : box.width;
      for (let at = Math.max(start - first, 0); at < end; at++) plane[base + at * stride] += wavelets * transfer.bytes;
    });
  }
}

const noLoads = (box) => DIRECTIONS.map(() => new Float64Array(box.width * box.height));

/** For each direction, the bytes that leave each core of a box, row by row. */
function loadsIn(box) {
  const loads = noLoads(box);
  floor.stages.forEach((stage, index) => {
    if (stage.wafer !== box.wafer) return;
    const flows = scene.links.flows[index];
    const uneven = flows.filter((flow) => !isEven(flow));
    for (const flow of [...summed(flows, true), ...summed(flows, false), ...uneven]) addFlow(loads, box, stage, flow);
  });
  for (const transfer of scene.links.transfers) addTransfer(loads, box, transfer);
  return loads;
}

/** What crosses one link: its `bytes`, and `terms` of [name, bytes], largest first. */
function crossing(link) {
  const box = { ...link, width: 1, height: 1 },
    terms = new Map(),
    stage = stageAt(link);
  function note(name, add) {
    const loads = noLoads(box);
    add(loads);
    if (loads[link.direction][0]) terms.set(name, (terms.get(name) ?? 0) + loads[link.direction][0]);
  }
  for (const flow of scene.links.flows[stage] ?? []) {
    note(flow.name, (loads) => addFlow(loads, box, floor.stages[stage], flow));
  }
  for (const transfer of scene.links.transfers) note(transfer.name, (loads) => addTransfer(loads, box, transfer));
  // Balanced routing gives fractions of a byte. Halves go to the even side, as in NumPy.
  const sum = [...terms.values()].reduce((a, b) => a + b, 0);
  const bytes = sum % 1 === 0.5 ? 2 * Math.round(sum / 2) : Math.round(sum);
  return { bytes, terms: [...terms].sort((a, b) => b[1] - a[1]) };
}

function onMesh({ x, y }) {
  return x >= 0 && y >= 0 && x < floor.width && y < floor.height;
}
const farEnd = ({ wafer, x, y, direction }) => ({
  wafer,
  x: x + HEADINGS[direction][0],
  y: y + HEADINGS[direction][1],
});
