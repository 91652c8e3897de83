// Code as plain text, with a button that copies it.

function render({ model, el }) {
  const copy = Object.assign(document.createElement("button"), { className: "jupyter-button" });
  const code = Object.assign(document.createElement("pre"), { tabIndex: 0 });
  const show = () => {
    code.textContent = model.get("text");
    copy.textContent = "Copy";
  };
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(model.get("text"));
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // the page may not write to the clipboard
      copy.textContent = "Selected: copy it";
    }
  };
  el.classList.add("lk-code");
  el.append(code, copy);
  model.on("change:text", show);
  show();
}

export default { render };
