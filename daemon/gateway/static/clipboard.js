// Copy buttons.

const SHOWN_MS = 2000;

export function copyOnClick(button, text) {
  button.addEventListener("click", async () => {
    button.dataset.outcome = (await copy(text())) ? "✓ copied" : "✕ refused by the browser";
    setTimeout(() => delete button.dataset.outcome, SHOWN_MS);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine has no such object.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
