// What the colours mean in each mode, and the legend that says so.

const LAST_SHADE = palette.shades.length - 1;
const shade = (share) => palette.shades[Math.round(clamp(share, 0, 1) * LAST_SHADE)];
const stageColour = (index) => palette.stages[index % palette.stages.length];
const busiestCycles = floor.stages.reduce((most, stage) => Math.max(most, stage.busy_cycles ?? 0), 0);

/** A stage's `fill`, the `ink` that reads well on it, and the `value` that the fill stands for. */
function stagePaint(index, mode) {
  const stage = floor.stages[index];
  const onRamp = (share, value) => ({ fill: shade(share), ink: share > 0.45 ? "white" : palette.ink, value });
  if (mode === "sram") return onRamp(stage.used_bytes / floor.sram_bytes, percent(stage.used_bytes / floor.sram_bytes));
  if (mode === "busy") return onRamp(stage.busy_cycles / (busiestCycles || 1), duration(stage.busy_cycles));
  return { fill: stageColour(index), ink: palette.ink, value: `${stage.width} × ${stage.height}` };
}

const linkShare = (bytes) => bytes / scene.traffic.max_link_bytes;

function showLegend(mode, closeUp) {
  const key = (colour, words) => element("span", {}, swatch(colour), words);
  const ramp = element("i", { className: "ramp", style: `background:linear-gradient(to right,${palette.ramp})` });
  const scale = (title, top) => [element("span", {}, "0", ramp, top), element("span", {}, title)];
  const entries = {
    stage: () => [element("span", {}, ...floor.stages.slice(0, 3).map((_, i) => swatch(stageColour(i))), "stages")],
    sram: () => scale("SRAM used on each core", size(floor.sram_bytes)),
    busy: () => scale("busy time (modelled)", duration(busiestCycles)),
    links: () => scale(closeUp ? "on each link" : "on the busiest link nearby", size(scene.traffic.max_link_bytes)),
  }[mode]();
  if (closeUp && scene.memory) entries.push(...Object.entries(palette.uses).map(([use, colour]) => key(colour, useName(use))));
  else entries.push(key(palette.idle, mode === "links" ? "no traffic" : "unused cores"));
  if (floor.missing.length) {
    const shown = floor.missing.length < floor.overflow_wafers ? `, of which ${floor.missing.length} are drawn` : "";
    const words = `what found no room: ${Number(floor.overflow_wafers.toPrecision(3))} wafers${shown}`;
    entries.push(element("span", {}, element("i", { className: "swatch overflow" }), words));
  }
  byId("legend").replaceChildren(...entries);
}

/** A bar of 1, 10, 100, ... cores. */
function showScale(pitch) {
  const cores = 10 ** Math.max(Math.floor(Math.log10(160 / pitch)), 0);
  const ruler = element("i", { className: "ruler", style: `width:${cores * pitch}px` });
  byId("scale").replaceChildren(ruler, `${whole(cores)} ${cores > 1 ? "cores" : "core"}`);
}
