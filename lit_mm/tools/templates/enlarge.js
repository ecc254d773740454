// Shows the SVG inside a clicked `button.enlarge` over the whole window, with zoom, and next to it the elements of its
// article that are marked `data-beside`. Shapes can size their labels by `--unit`, the number of the image's pixels in
// one pixel of the screen.
(() => {
  const dialog = document.querySelector("#enlarged");
  const stage = dialog.querySelector(".stage");
  const STEP = 1.5, MOST = 16;
  let picture, scale;

  function fitting() {
    const { width, height } = picture.viewBox.baseVal;
    return Math.min(stage.offsetWidth / width, stage.offsetHeight / height) * 0.98;
  }

  // The point of the picture that lies at (x, y) of the window stays there.
  function zoom(wanted, x = innerWidth / 2, y = innerHeight / 2) {
    const before = picture.getBoundingClientRect(), { width, height } = picture.viewBox.baseVal;
    scale = Math.min(Math.max(wanted, Math.min(fitting(), 1)), Math.max(MOST, fitting()));
    picture.style.cssText = `width: ${width * scale}px; height: ${height * scale}px; --unit: ${1 / scale}`;
    const after = picture.getBoundingClientRect();
    stage.scrollLeft += after.left + ((x - before.left) / before.width) * after.width - x;
    stage.scrollTop += after.top + ((y - before.top) / before.height) * after.height - y;
    dialog.querySelector("output").value = `${Math.round(100 * scale)}%`;
  }

  const actions = {
    "+": () => zoom(scale * STEP),
    "-": () => zoom(scale / STEP),
    0: () => zoom(fitting()),
    b: () => dialog.querySelector("[value=b]").setAttribute("aria-pressed", !stage.classList.toggle("bare")),
    Escape: () => dialog.close(),
  };

  document.addEventListener("click", ({ target }) => {
    const opener = target.closest("button.enlarge");
    if (!opener) return;
    picture = opener.querySelector("svg").cloneNode(true);
    picture.removeAttribute("class");
    stage.replaceChildren(picture);
    dialog.querySelector("bdi").textContent = opener.dataset.title;
    const texts = [...opener.closest("article").querySelectorAll("[data-beside]")];
    dialog.querySelector("aside").replaceChildren(...texts.map((text) => text.cloneNode(true)));
    dialog.showModal();
    zoom(fitting());
    stage.focus();
  });
  dialog.querySelector("header").addEventListener("click", ({ target }) => actions[target.value]?.());
  dialog.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (!ctrlKey && !metaKey) actions[key === "=" ? "+" : key]?.();
  });
  stage.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(scale * STEP ** -Math.max(-1, Math.min(1, event.deltaY / 200)), event.clientX, event.clientY);
  }, { passive: false });
  stage.addEventListener("pointermove", (event) => {
    if (event.buttons === 1 && event.target !== stage) stage.scrollBy(-event.movementX, -event.movementY);
  });
})();
