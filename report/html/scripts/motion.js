// The layer over the map: the step that the timeline is at, and the selection.
// Arrows show a step's direction and extent. They do not replay its wavelets.

const ARROW_SPACING = 22;

/** `moment` is null, or an `event` with its `transfer` and its `progress` from 0 to 1. */
function drawMotion(camera, moment, selection) {
  const pen = freshPen(byId("motion"));
  if (moment) drawStep(pen, camera, moment);
  if (selection) drawSelection(pen, camera, selection);
}

function drawStep(pen, camera, { event, transfer, progress }) {
  const stage = floor.stages[event.stage],
    colour = palette.kinds[event.kind];
  const active = (transfer?.stages ?? [event.stage]).map((index) => camera.rectangle(floor.stages[index], 3));
  pen.fillStyle = "rgb(255 255 255 / 0.35)";
  pen.fillRect(0, 0, camera.width, camera.height);
  for (const rectangle of active) {
    pen.clearRect(...rectangle);
    pen.fillStyle = `rgb(255 255 255 / ${camera.closeUp ? 0.5 : 0.55})`;
    pen.fillRect(...rectangle);
    Object.assign(pen, { strokeStyle: colour, lineWidth: 3 });
    pen.strokeRect(...rectangle);
  }
  if (event.skipped) return;
  if (transfer) drawTransfer(pen, camera, transfer, progress, colour);
  else if (event.kind === "shift") drawShift(pen, camera, stage, progress, colour);
  for (const cores of event.roots?.lines.map((line) => lineOf(stage, event.roots.along_x, line)) ?? [stage]) {
    if (event.groups) drawCollective(pen, camera, cores, event, progress, colour);
    else if (event.kind === "compute") drawCompute(pen, camera, cores, progress, colour);
  }
}

/** Some of a stage's lines, evenly spaced, among those on the screen. `at(line, core)` is a core's centre. */
function linesOf(camera, stage, alongX) {
  const box = camera.visible(stage.wafer),
    lines = [];
  const [start, count] = alongX ? ["y", "height"] : ["x", "width"];
  const stride = Math.min(Math.ceil(ARROW_SPACING / camera.pitch), stage[count]);
  for (let line = stage[start] + (stride >> 1); box && line < stage[start] + stage[count]; line += stride) {
    if (line >= box[start] && line < box[start] + box[count]) lines.push(line);
  }
  const at = (line, core) =>
    alongX
      ? camera.point(stage.wafer, stage.x + core + 0.5, line + 0.5)
      : camera.point(stage.wafer, line + 0.5, stage.y + core + 0.5);
  return { lines, at };
}

const arrowThickness = (camera) => clamp(camera.pitch / 9, 3.5, 8);

/** A multicast grows from each run's root to its ends, and a reduction from the ends to the root. */
function drawCollective(pen, camera, stage, { kind, groups }, progress, colour) {
  const { lines, at } = linesOf(camera, stage, groups.along_x),
    thickness = arrowThickness(camera);
  const runStride = Math.ceil(10 / (groups.cores * camera.pitch));
  for (const line of lines) {
    for (let run = 0; run < groups.runs; run += runStride) {
      const first = run * groups.cores,
        root = first + groups.root;
      for (const end of [first, first + groups.cores - 1].filter((core) => core !== root)) {
        const [from, to] = kind === "reduce" ? [end, root] : [root, end];
        arrow(pen, ...at(line, from), ...at(line, from + (to - from) * progress), thickness, colour);
      }
      pen.fillStyle = palette.ink;
      pen.beginPath();
      pen.arc(...at(line, root), thickness * 0.8, 0, 2 * Math.PI);
      pen.fill();
    }
  }
}

/** Both operands of a distributed GEMM move round their rings. */
function drawShift(pen, camera, stage, progress, colour) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: arrowThickness(camera), lineDashOffset: -60 * progress });
  pen.setLineDash([10, 10]);
  pen.beginPath();
  for (const [alongX, cores] of [
    [true, stage.width],
    [false, stage.height],
  ]) {
    const { lines, at } = linesOf(camera, stage, alongX);
    for (const line of lines) {
      pen.moveTo(...at(line, 0));
      pen.lineTo(...at(line, cores - 1));
    }
  }
  pen.stroke();
  pen.setLineDash([]);
}

function drawCompute(pen, camera, stage, progress, colour) {
  Object.assign(pen, { fillStyle: colour, globalAlpha: 0.2 + 0.4 * progress });
  if (camera.closeUp) {
    const [rows, columns] = [true, false].map((alongX) => linesOf(camera, stage, alongX).lines);
    for (const y of rows) for (const x of columns) pen.fillRect(...coreSquare(camera, { wafer: stage.wafer, x, y }));
  } else pen.fillRect(...camera.rectangle(stage, 3));
  pen.globalAlpha = 1;
}

/** The straight stretches of a transfer on lines at least `spacing` apart, joined up where only their load differs. */
function stretchesOf(legs, spacing) {
  const kept = [];
  eachRun(legs, (direction, line, start, stop) => {
    const last = kept.at(-1);
    const apart = last?.direction === direction ? line - last.line : Infinity;
    if (apart === 0 && last.stop === start) last.stop = stop;
    else if (apart === 0 || apart >= spacing) kept.push({ direction, line, start, stop });
  });
  return kept;
}

function drawTransfer(pen, camera, transfer, progress, colour) {
  for (const legs of transfer.legs) {
    for (const { direction, line, start, stop } of stretchesOf(legs, ARROW_SPACING / camera.pitch)) {
      const at = (core) =>
        camera.point(legs.wafer, ...(direction < 2 ? [core + 0.5, line + 0.5] : [line + 0.5, core + 0.5]));
      const [from, to] = direction % 2 ? [stop - 1, start - 1] : [start, stop];
      arrow(pen, ...at(from), ...at(from + (to - from) * progress), arrowThickness(camera), colour);
    }
  }
}

function drawSelection(pen, camera, selection) {
  pen.beginPath();
  if (!camera.closeUp)
    pen.arc(
      ...camera.point(selection.wafer, selection.x + 0.5, selection.y + 0.5),
      Math.max(camera.pitch, 7),
      0,
      2 * Math.PI,
    );
  else if (selection.direction === undefined) pen.roundRect(...coreSquare(camera, selection), camera.pitch / 16);
  else {
    const [x, y, toX, toY] = camera.linkEnds(selection),
      pad = camera.pitch * 0.13;
    const [padX, padY] = selection.direction < 2 ? [2, pad] : [pad, 2];
    pen.roundRect(
      Math.min(x, toX) - padX,
      Math.min(y, toY) - padY,
      Math.abs(toX - x) + 2 * padX,
      Math.abs(toY - y) + 2 * padY,
      4,
    );
  }
  for (const [strokeStyle, lineWidth] of [
    ["white", 6],
    [palette.ink, 3],
  ]) {
    Object.assign(pen, { strokeStyle, lineWidth });
    pen.stroke();
  }
}
