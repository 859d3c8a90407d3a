// The buttons that copy a command. Unlike the Clipboard API, execCommand also works in a notebook's sandboxed frame.

for (const button of document.querySelectorAll(".command button")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}
