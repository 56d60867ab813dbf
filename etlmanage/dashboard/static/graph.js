// Helps with a graph that is larger than its frame. The page also works without this.
"use strict";

// Scrolls so that a point, given as shares of the drawing's width and height, is in the middle.
function centre(canvas, x, y) {
  canvas.scrollTo(x * canvas.scrollWidth - canvas.clientWidth / 2, y * canvas.scrollHeight - canvas.clientHeight / 2);
}

function shares(drawing, x, y) {
  const { left, top, width, height } = drawing.getBoundingClientRect();
  return [(x - left) / width, (y - top) / height];
}

// The boxes are in order of health, so the first is the worst.
function startAtChosenOrWorst(canvas, drawing) {
  const box = drawing.querySelector(".box[aria-current]") ?? drawing.querySelector(".box");
  const { left, top, width, height } = box.getBoundingClientRect();
  centre(canvas, ...shares(drawing, left + width / 2, top + height / 2));
}

// "Fit" shows the whole drawing, and a click on that zooms in on the place.
function offerFit(canvas, drawing) {
  const button = canvas.parentElement.querySelector(".fit");
  const isFitted = () => canvas.classList.contains("fitted");
  const toggle = () => button.setAttribute("aria-pressed", canvas.classList.toggle("fitted"));
  const showIfNeeded = () => {
    const overflows = canvas.scrollWidth > canvas.clientWidth || canvas.scrollHeight > canvas.clientHeight;
    button.hidden = !overflows && !isFitted();
  };
  new ResizeObserver(showIfNeeded).observe(canvas);
  button.addEventListener("click", () => {
    toggle();
    if (!isFitted()) startAtChosenOrWorst(canvas, drawing);
  });
  drawing.addEventListener("click", ({ clientX, clientY }) => {
    if (!isFitted()) return;
    const point = new DOMPoint(clientX, clientY).matrixTransform(drawing.getScreenCTM().inverse());
    const { width, height } = drawing.viewBox.baseVal;
    toggle();
    centre(canvas, point.x / width, point.y / height);
  });
}

function lightLinksOfPointedJob(drawing) {
  const light = ({ target }) => {
    const job = target.closest("[data-job]")?.dataset.job;
    for (const link of drawing.querySelectorAll(".link")) {
      link.classList.toggle("lit", link.dataset.from === job || link.dataset.to === job);
    }
  };
  drawing.addEventListener("pointerover", light);
  drawing.addEventListener("focusin", light);
}

for (const canvas of document.querySelectorAll(".canvas")) {
  const drawing = canvas.querySelector("svg");
  startAtChosenOrWorst(canvas, drawing);
  offerFit(canvas, drawing);
  lightLinksOfPointedJob(drawing);
}
