// One core's memory map, looked up in its stage's tables (scene/memory.py).

function stageAt({ wafer, x, y }) {
  return floor.stages.findIndex(
    (s) => s.wafer === wafer && x >= s.x && x < s.x + s.width && y >= s.y && y < s.y + s.height,
  );
}

/** The blocks of a core in a stage, each with what it holds in words. */
function memoryOf(stage, core) {
  const { transposed, blocks } = scene.memory.stages[stage];
  const across = core.x - floor.stages[stage].x,
    down = core.y - floor.stages[stage].y;
  const place = transposed ? { x: down, y: across } : { x: across, y: down };

  function shard(number) {
    const sharding = scene.memory.shardings[number];
    if (sharding.texts) return sharding.texts[place[sharding.axis]];
    const start = sharding.start + place[sharding.axis] * sharding.size;
    return start < sharding.stop ? `${start}:${Math.min(start + sharding.size, sharding.stop)}` : "";
  }

  function words(holds) {
    if (typeof holds !== "object") return typeof holds === "number" ? shard(holds) : holds;
    const inputs = holds.inputs === null ? [] : [shard(holds.inputs)];
    const parts = holds.parts
      .map(([name, sharding]) => [name, [shard(sharding), ...inputs]])
      .filter(([, ranges]) => ranges.every(Boolean))
      .map(([name, ranges]) => `${name}[${ranges.join(", ")}]`);
    return parts.length ? holds.prefix + parts.join(", ") : "padding";
  }

  return blocks.map((block) => ({ ...block, holds: words(block.holds) }));
}

/** [use, bytes] for each core of a stage, with the buffers at their peak. */
function usesOf(stage) {
  return [
    ["code", floor.code_reserve_bytes],
    ["weights", stage.weight_bytes],
    ["cache", stage.cache_bytes],
    ["buffers", stage.buffer_bytes],
    ["free", floor.sram_bytes - stage.used_bytes],
  ];
}
