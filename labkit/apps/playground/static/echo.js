// Answers each number once the page has drawn all that came before it.

function render({ model }) {
  const answer = () => {
    const number = model.get("sent");
    requestAnimationFrame(() => {
      model.set("drawn", number);
      model.save_changes();
    });
  };
  model.on("change:sent", answer);
  answer();
}

export default { render };
