// Turns the pointer and the keys into the timeline's pans and zooms.

import { $ } from "./dom.js";

const DRAG_PIXELS = 4;

export function listen(canvas, timeline) {
  let pressedAt = null;
  let isDrag = false;
  canvas.addEventListener("pointerdown", (event) => {
    [pressedAt, isDrag] = [event.clientX, false];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", ({ clientX }) => {
    if (pressedAt === null) return;
    isDrag ||= Math.abs(clientX - pressedAt) > DRAG_PIXELS;
    if (!isDrag) return;
    timeline.pan((pressedAt - clientX) / timeline.pixels);
    pressedAt = clientX;
  });
  canvas.addEventListener("lostpointercapture", () => (pressedAt = null));
  canvas.addEventListener("click", (event) => isDrag || timeline.selectAt(event));
  canvas.addEventListener("dblclick", (event) => timeline.zoomTo(event));
  canvas.addEventListener("wheel", (event) => {
    const { deltaX, deltaY, ctrlKey, metaKey, shiftKey } = event;
    if (ctrlKey || metaKey)
      timeline.zoom(Math.exp(Math.max(-40, Math.min(40, deltaY)) / 100), timeline.shareAt(event));
    else if (shiftKey || Math.abs(deltaX) > Math.abs(deltaY))
      timeline.pan((deltaX || deltaY) / timeline.pixels);
    else return;
    event.preventDefault();
  });

  const keys = {
    w: () => timeline.zoom(0.5),
    s: () => timeline.zoom(2),
    a: () => timeline.pan(-0.2),
    d: () => timeline.pan(0.2),
  };
  addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey, target }) => {
    if (canvas.offsetParent && !(ctrlKey || metaKey || altKey || target.matches("input"))) keys[key]?.();
  });
  $("zoom-in").addEventListener("click", keys.w);
  $("zoom-out").addEventListener("click", keys.s);
}
