// Runs before the rest of the file is parsed. A page on disk cannot fetch its own file, so live.js
// loads it in a hidden frame, and this answers from inside that frame. If the file has not been
// rewritten, only its first lines are read.
"use strict";
const isReread = window.parent !== window && window.name.startsWith("reread ");
if (isReread) {
  const { heartbeat, written } = document.documentElement.dataset;
  // Any site can frame a served report, so only its own origin is answered. A file has no origin,
  // and no site can frame one.
  const reader = location.protocol === "file:" ? "*" : location.origin;
  const answer = (json) =>
    parent.postMessage({ heartbeat: Number(heartbeat), written, json }, reader);
  if (window.name === `reread ${written}`) {
    answer(null);
    window.stop();
  } else {
    addEventListener("DOMContentLoaded", () => answer(document.getElementById("data").textContent));
  }
}
