// The steps that are drawn in full, and the reader's choice among them.

class DrawnSteps {
  steps = [];

  constructor() {
    this.section = find("#timeline");
    this.select = find("select", this.section);
    this.timeline = new Timeline(this.section);
    this.memory = new MemoryView(find("#memory"), find("#owners"));
    this.select.onchange = () => {
      this.isChosenByReader = true;
      this.showChoice();
    };
    for (const type of ["pointerdown", "focusin"]) {
      this.section.addEventListener(type, () => { this.isChosenByReader = true; });
    }
  }

  // A step that the reader is looking at stays as it is.
  show(steps) {
    const kept = this.isChosenByReader ? this.timeline.step : null;
    this.steps = steps.filter(({ tracks, label }) => tracks.length && label !== kept?.label);
    if (kept) this.steps.unshift(kept);
    this.section.hidden = !this.steps.length;
    setChoices(this.select, this.steps.map(({ label }) => label));
    this.select.selectedIndex = 0;
    this.showChoice();
    this.memory.show(this.steps.flatMap(({ memory }) => memory));
  }

  // Shows the first of these, whatever the reader was looking at.
  add(steps) {
    this.isChosenByReader = false;
    this.show([...steps, ...this.steps.filter((old) => !steps.some(({ label }) => label === old.label))]);
    this.isChosenByReader = true;
  }

  showChoice() {
    const step = this.steps[this.select.selectedIndex];
    if (step && step !== this.timeline.step) this.timeline.show(step);
  }
}
