// Dead cores. The map is the logical mesh, so it marks where a column steps over one, and hatches the rows
// that are lost. Their card draws the physical mesh.

const LOST_ROWS = scene.defects?.rows_lost ?? 0;
const CROSS_PITCH = 9; // From here on a dead core is a cross, and below it a dot.

/** Each has its physical `x` and `y`, and `before`: the logical row whose core follows it in its column. */
const deadCores = (() => {
  const skipped = new Uint32Array(floor.width);
  return Array.from(scene.defects?.cores.values ?? [], (index) => {
    const x = index % floor.width,
      y = Math.floor(index / floor.width);
    return { x, y, before: y - skipped[x]++ };
  });
})();

/** Dots are larger than their cores so that a few can be seen, but together they never cover much of a wafer. */
const dotSide = (pitch) =>
  Math.max(Math.min(pitch * Math.sqrt((0.04 * floor.width * floor.height) / deadCores.length), 4), pitch);
const showsDeadCores = (pitch) => deadCores.length > 0 && dotSide(pitch) >= 1.5;

function markDead(pen, x, y, pitch, arm) {
  if (pitch < CROSS_PITCH) {
    const side = dotSide(pitch);
    pen.fillStyle = palette.dead;
    return pen.fillRect(x - side / 2, y - side / 2, side, side);
  }
  const cross = new Path2D(`M${x - arm} ${y - arm}l${2 * arm} ${2 * arm}m0 ${-2 * arm}l${-2 * arm} ${2 * arm}`);
  for (const [strokeStyle, lineWidth] of [
    ["white", arm * 0.45 + 4],
    [palette.dead, arm * 0.45 + 1],
  ]) {
    Object.assign(pen, { strokeStyle, lineWidth, lineCap: "round" });
    pen.stroke(cross);
  }
}

function drawDefects(pen, camera, wafer) {
  if (LOST_ROWS) {
    const [left, top, width, height] = camera.rectangle({ wafer, y: floor.height, height: LOST_ROWS }, 2);
    hatch(pen, camera, [left, top, width, height], palette.muted, palette.idle);
    const words = [`${counted(LOST_ROWS, "row")} lost to dead cores`, "lost"];
    if (height > 16) label(pen, words, left + width / 2, top + height / 2, { room: width, bold: true, halo: true });
  }
  const box = camera.visible(wafer);
  if (!box || !showsDeadCores(camera.pitch)) return;
  const stacked = new Map(); // Dead cores that follow each other in a column share a mark.
  for (const { x, before } of deadCores) {
    if (x < box.x || x >= box.x + box.width || before < box.y || before > box.y + box.height) continue;
    const spot = before * floor.width + x;
    stacked.set(spot, (stacked.get(spot) ?? 0) + 1);
  }
  const arm = Math.max(camera.pitch * 0.12, 3);
  for (const [spot, count] of stacked) {
    const [x, y] = camera.point(wafer, (spot % floor.width) + 0.5, Math.floor(spot / floor.width));
    markDead(pen, x, y, camera.pitch, arm);
    const style = { colour: palette.dead, align: "left", bold: true, halo: true };
    if (count > 1 && camera.closeUp) label(pen, [`${count}`], x + arm + 5, y, style);
  }
}

/** A sentence on where a core physically is, if dead cores in its column have displaced it. */
function physicalPlace({ x, y }) {
  const skipped = deadCores.filter((dead) => dead.x === x && dead.before <= y).length;
  if (!skipped) return [];
  return [`Physically it is (${x}, ${y + skipped}): its column steps over ${counted(skipped, "dead core")}.`];
}

/** The whole physical mesh: each column's cores in use, its dead cores, and the live ones left over at its end. */
function drawPhysicalMesh(canvas) {
  const pen = freshPen(canvas),
    rows = floor.height + LOST_ROWS + scene.defects.spare_rows,
    [left, top] = [42, 20];
  const pitch = Math.min((canvas.clientWidth - left - 8) / floor.width, (canvas.clientHeight - top - 8) / rows);
  const ends = new Uint32Array(floor.width).fill(floor.height);
  for (const { x, before } of deadCores) if (before < floor.height) ends[x]++;
  pen.translate(left, top);
  pen.fillStyle = palette.left_over;
  pen.fillRect(0, 0, floor.width * pitch, rows * pitch);
  pen.beginPath();
  ends.forEach((end, x) => pen.rect(x * pitch, 0, pitch, end * pitch));
  pen.fillStyle = palette.core;
  pen.fill();
  pen.fillStyle = "white";
  if (pitch >= CROSS_PITCH) {
    for (let x = 0; x <= floor.width; x++) pen.fillRect(x * pitch - 1, 0, 2, rows * pitch);
    for (let y = 0; y <= rows; y++) pen.fillRect(0, y * pitch - 1, floor.width * pitch, 2);
  }
  for (const { x, y } of deadCores) markDead(pen, (x + 0.5) * pitch, (y + 0.5) * pitch, pitch, pitch * 0.25);
  const firstSpare = floor.height + LOST_ROWS;
  Object.assign(pen, { strokeStyle: palette.ink, lineWidth: 1.5, lineCap: "butt" });
  pen.setLineDash([5, 4]);
  if (firstSpare < rows) pen.stroke(new Path2D(`M0 ${firstSpare * pitch}h${floor.width * pitch}`));
  const ticks = (count) => (pitch >= 18 ? Array(count).keys() : [0, count - 1]),
    style = { px: 12, colour: palette.muted };
  for (const x of ticks(floor.width)) label(pen, [`${x}`], (x + 0.5) * pitch, -9, style);
  for (const y of ticks(rows)) label(pen, [`${y}`], -6, (y + 0.5) * pitch, { ...style, align: "right" });
}
