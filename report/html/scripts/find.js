// The field that finds a core or a layer. It takes the page's own forms, such as `Core (381, 663) on wafer 2`.

const CORE_FORM =
  /^(?:core)?[\s(\[]*(?:x[\s=]*)?(\d+)[\s,]+(?:y[\s=]*)?(\d+)(?:[\s,)\]]+(?:(?:on|of)\s+)?(?:wafer\s*)?(\d+))?[\s)\]]*$/i;
const LAYER_FORM = /^(?:l|layers?)?[\s.]*(\d+)$/i;

const stepsOfLayer = (layer) =>
  scene.timeline.events.filter((event) => event.layer === layer && event.kind !== "transfer");

/** Goes to what `text` names. Returns what is wrong with it, or nothing. */
function find(text, explorer) {
  const layers = scene.timeline.events.reduce((count, { layer }) => Math.max(count, (layer ?? -1) + 1), 0);
  const [, x, y, wafer] = (text.match(CORE_FORM) ?? []).map(Number),
    layer = Number(text.match(LAYER_FORM)?.[1]);
  const core = { wafer: wafer || 0, x, y };
  if (onMesh(core) && core.wafer < floor.wafers) explorer.visit(core);
  else if (layer < layers) {
    explorer.showStages({ layer, stages: [...new Set(stepsOfLayer(layer).map((event) => event.stage))] });
  } else {
    const last = `${floor.width - 1},${floor.height - 1}`;
    const cores = floor.wafers > 1 ? `X,Y,WAFER from 0,0,0 to ${last},${floor.wafers - 1}` : `X,Y from 0,0 to ${last}`;
    return `Give a core as ${cores}${layers ? `, or a layer from 0 to ${layers - 1}` : ""}.`;
  }
  return "";
}

function listenToFind(explorer) {
  const field = byId("goto");
  field.oninput = () => field.setCustomValidity("");
  field.onkeydown = (press) => {
    if (press.key !== "Enter") return;
    press.preventDefault();
    field.setCustomValidity(find(field.value.trim(), explorer));
    field.reportValidity();
  };
}
