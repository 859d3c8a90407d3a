// Draws who sends to whom on the lines of a stage. A send that passes cores by is an arc over them, so a chain is a row
// of short arrows, a tree is nested arcs and a star is a fan.

const ARROW_SPACING = 22;
const ARC_SPACING = 64;
const INSET_PIXELS = 400;
const LEAST_ARROW = 9; // A shorter send gets no head of its own, in pixels.

const arrowThickness = (camera) => clamp(camera.pitch / 9, 3.5, 8);

/** Some of a stage's lines, evenly spaced, among those on the screen. `at(line, core)` is a core's centre. */
function linesOf(camera, stage, alongX, spacing = ARROW_SPACING) {
  const box = camera.visible(stage.wafer),
    lines = [];
  const [start, count] = alongX ? ["y", "height"] : ["x", "width"];
  const stride = camera.closeUp ? 1 : Math.min(Math.ceil(spacing / camera.pitch), stage[count]);
  for (let line = stage[start] + (stride >> 1); box && line < stage[start] + stage[count]; line += stride) {
    if (line >= box[start] && line < box[start] + box[count]) lines.push(line);
  }
  const at = (line, core) =>
    alongX
      ? camera.point(stage.wafer, stage.x + core + 0.5, line + 0.5)
      : camera.point(stage.wafer, line + 0.5, stage.y + core + 0.5);
  return { lines, at };
}

/** A group's sends as { from, to, round }. In a reduction, a core sends in the round after its last input. */
function sendsOf({ sends, cores, root }) {
  const pairs = sends.values,
    ready = new Uint32Array(cores),
    listed = [];
  for (let i = 0; i < pairs.length; i += 2) {
    const [from, to] = [pairs[i], pairs[i + 1]];
    listed.push({ from, to, round: ready[from] });
    if (root !== null) ready[to] = Math.max(ready[to], ready[from] + 1);
  }
  return { listed, depth: root === null ? 1 : ready[root] };
}

/** `cores` is the box that takes part. Groups too small to see are thinned out. */
function drawGroups(pen, camera, cores, group, progress, colour) {
  const { lines, at } = linesOf(camera, cores, group.along_x, group.sends ? ARC_SPACING : ARROW_SPACING);
  const thickness = arrowThickness(camera),
    shape = group.sends ? sendsShape(camera, group, progress) : multicastShape(camera, group, progress);
  const runStride = Math.ceil(10 / (group.cores * camera.pitch));
  for (const line of lines) {
    for (let run = 0; run < group.runs; run += runStride) {
      pen.save();
      pen.translate(...at(line, run * group.cores));
      if (!group.along_x) pen.rotate(Math.PI / 2);
      Object.assign(pen, { fillStyle: colour, strokeStyle: colour });
      shape(pen, colour);
      pen.fillStyle = palette.ink;
      pen.beginPath();
      if (group.root !== null) pen.arc(group.root * camera.pitch, 0, thickness * 0.8, 0, 2 * Math.PI);
      pen.fill();
      pen.restore();
    }
  }
}

/** Where a reduction's group is too small on the map to show its pattern, a card in the corner enlarges it. */
function drawEnlarged(pen, camera, group, progress, colour) {
  const width = Math.min(INSET_PIXELS, camera.width - 60),
    pitch = Math.min(width / group.cores, 44),
    span = pitch * (group.cores - 1);
  if (pitch < 1.5 * camera.pitch || camera.closeUp) return;
  const card = [8, camera.height - 96, Math.max(span, 190) + 32, 88];
  pen.save();
  Object.assign(pen, { fillStyle: "white", strokeStyle: "#9aa3b2", lineWidth: 1 });
  pen.fillRect(...card);
  pen.strokeRect(...card);
  const title = `one group of ${counted(group.cores, "core")}, enlarged`;
  label(pen, [title], 16, card[1] + 12, { px: 12, colour: palette.muted, align: "left" });
  pen.translate(card[0] + (card[2] - span) / 2, card[1] + 54);
  const side = Math.min(pitch * 0.6, 14);
  for (let core = 0; core < group.cores; core++) {
    pen.fillStyle = core === group.root ? palette.ink : palette.core;
    pen.fillRect(core * pitch - side / 2, -side / 2, side, side);
  }
  Object.assign(pen, { fillStyle: colour, strokeStyle: colour });
  sendsShape({ pitch, closeUp: pitch >= CLOSE_UP_PITCH }, group, progress)(pen);
  pen.restore();
}

/** A multicast is one message that grows from the root to both ends. Like every shape, it lies along +x from core 0. */
function multicastShape(camera, { cores, root }, progress) {
  const ends = [0, cores - 1].filter((end) => end !== root).map((end) => root + (end - root) * progress);
  return (pen, colour) => {
    for (const end of ends) arrow(pen, root * camera.pitch, 0, end * camera.pitch, 0, arrowThickness(camera), colour);
  };
}

/** The sends appear round by round. Those towards core 0 arch to one side of the line, and the others to the other. */
function sendsShape(camera, group, progress) {
  const { listed, depth } = sendsOf(group),
    { pitch, closeUp } = camera;
  const longest = listed.reduce((most, { from, to }) => Math.max(most, Math.abs(to - from)), 1);
  const tallest = closeUp ? 0.48 * pitch : 0.45 * ARC_SPACING,
    head = closeUp ? clamp(pitch / 5, 7, 14) : 7;
  const [strokes, heads, headed] = [new Path2D(), new Path2D(), new Set()];
  // From afar, a star's hundreds of arcs would merge into a blot.
  const drawnArcs = new Set(),
    blur = closeUp ? 1 : 18;
  for (const { from, to, round } of listed) {
    const grown = Math.min(progress * depth - round, 1),
      hops = Math.abs(to - from),
      way = Math.sign(to - from);
    const arc = `${Math.round((from * pitch) / blur)} ${Math.round((to * pitch) / blur)}`;
    if (grown <= 0 || (hops * pitch > blur && drawnArcs.has(arc))) continue;
    if (hops * pitch > blur) drawnArcs.add(arc);
    const gap = closeUp ? 0.12 * way : 0,
      [start, span] = [(from + gap) * pitch, (to - from - 2 * gap) * pitch];
    const height = hops > 1 ? -way * Math.min(tallest * Math.sqrt(hops / longest), 0.6 * hops * pitch) : 0;
    // The first `grown` of a quadratic Bézier curve, by de Casteljau's rule.
    const control = [start + (span * grown) / 2, 2 * height * grown],
      tip = [start + span * grown, 4 * height * grown * (1 - grown)];
    const angle = Math.atan2(tip[1] - control[1], tip[0] - control[0]);
    const behind = (length, turn) => [
      tip[0] - length * Math.cos(angle + turn),
      tip[1] - length * Math.sin(angle + turn),
    ];
    const spot = Math.round(tip[0] / (4 * LEAST_ARROW)),
      short = hops * pitch < LEAST_ARROW;
    strokes.moveTo(start, 0);
    strokes.quadraticCurveTo(...control, ...(short ? tip : behind(head / 2, 0)));
    if (short && (longest > 1 || headed.has(spot))) continue;
    headed.add(spot);
    heads.addPath(new Path2D(`M${tip}L${behind(head, 0.5)}L${behind(head, -0.5)}Z`));
  }
  return (pen) => {
    pen.lineWidth = closeUp ? clamp(pitch / 20, 2, 4) : 1.5;
    pen.stroke(strokes);
    pen.fill(heads);
  };
}
