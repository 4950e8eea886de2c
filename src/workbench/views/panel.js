// The part of a panel that has to run in the browser.

// A page that was reloaded ignores the kernel's updates to an output, so the copy is written to the notebook here.
function updateCopy(model) {
  const cells = model.widget_manager.context?.model?.cells; // only JupyterLab has this
  const copy = model.get("copy");
  for (const cell of (copy && cells) || []) {
    for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
      const html = [cell.outputs.get(index).data["text/html"] ?? ""].flat().join("");
      if (html !== copy && html.includes(`id="${model.get("copy_id")}"`)) {
        cell.outputs.set(index, { output_type: "display_data", data: { "text/html": copy }, metadata: {} });
      }
    }
  }
}

function initialize({ model }) {
  model.on("change:copy", () => updateCopy(model));
}

function render({ model, el }) {
  const panel = () => el.closest(".wb-panel");

  // The notebook would take Enter, the arrows and the letters for its own commands. Ctrl+S must still reach it.
  function keepPlainKeys(event) {
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.key === "Escape");
    const isOurs = isPlain && !(event.shiftKey && event.key === "Enter");
    if (panel()?.contains(event.target)) event.target.toggleAttribute("data-lm-suppress-shortcuts", isOurs);
  }

  function reportRow(event) {
    const row = event.target.closest?.(".wb-results tr");
    if (row?.rowIndex > 0 && panel()?.contains(row)) model.send({ row: row.rowIndex - 1 });
  }

  // A box that is too short for its path shows the file's name. No event tells when the kernel has filled one.
  function showEndsOfPaths() {
    for (const box of panel()?.querySelectorAll(".wb-path input:not(:focus)") ?? []) box.scrollLeft = box.scrollWidth;
  }

  updateCopy(model);
  window.addEventListener("keydown", keepPlainKeys, true);
  window.addEventListener("click", reportRow);
  const timer = setInterval(showEndsOfPaths, 400);
  return () => {
    window.removeEventListener("keydown", keepPlainKeys, true);
    window.removeEventListener("click", reportRow);
    clearInterval(timer);
  };
}

export default { initialize, render };
