// A stacked bar chart whose legend shows the values of the bucket selected by pointer or keyboard.

import { createElement, updateChildren, updateText } from "./dom.js";
import { formatNumber, formatPercent, formatTime, sumValues } from "./format.js";
import { Plot } from "./plot.js";

/** @import {Buckets, Series} from "./plot.js" */

export class Chart {
  /** @type {Series[]} From the bottom of the stack to the top. */
  #series = [];
  /** @type {Buckets} */
  #buckets = { startTimesMs: [], seconds: [], bucketMs: 0, fromMs: 0 };
  /** The start time of the bucket that the legend describes, or 0 for the whole range. */
  #selectedMs = 0;
  /** @type {Plot | undefined} */
  #plot;
  #canvas = createElement("canvas", "");
  #legend = createElement("ul", "legend");
  #caption = createElement("span", "muted");

  /**
   * @param {HTMLElement} figure
   * @param {AbortSignal} signal Aborts when the chart is removed.
   */
  constructor(figure, signal) {
    const container = createElement("div", "plot", this.#canvas);
    container.tabIndex = 0;
    container.role = "application";
    container.ariaLabel = `${figure.textContent}. The left and right arrow keys select an interval.`;
    figure.firstElementChild?.append(" ", this.#caption);
    figure.append(container, this.#legend);

    /** @param {PointerEvent} event */
    const handlePointer = (event) => {
      const x = event.clientX - container.getBoundingClientRect().left;
      this.#selectBucket(this.#plot?.findBucketStart(x) ?? 0);
    };
    container.addEventListener("pointermove", handlePointer);
    container.addEventListener("pointerdown", handlePointer);
    container.addEventListener("pointerleave", (event) => {
      if (event.pointerType === "mouse") this.#selectBucket(0);
    });
    container.addEventListener("keydown", (event) => this.#handleKey(event));
    container.addEventListener("blur", () => {
      this.#legend.ariaLive = "off";
      this.#selectBucket(0);
    });

    const redrawPlot = () => this.#drawPlot();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawPlot, { signal });
    const resizeObserver = new ResizeObserver(redrawPlot);
    resizeObserver.observe(container);
    signal.addEventListener("abort", () => resizeObserver.disconnect());
  }

  /**
   * @param {Buckets} buckets
   * @param {Series[]} series
   */
  render(buckets, series) {
    this.#buckets = buckets;
    this.#series = series;
    this.#drawPlot();
    this.#updateLegend();
  }

  #drawPlot() {
    this.#plot = new Plot(this.#canvas, this.#buckets, this.#series);
    this.#plot.draw(this.#selectedMs);
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const { startTimesMs } = this.#buckets;
    const index = startTimesMs.indexOf(this.#selectedMs);
    const lastIndex = startTimesMs.length - 1;
    const nextIndex = {
      ArrowLeft: index < 0 ? lastIndex : Math.max(0, index - 1),
      ArrowRight: index < 0 ? lastIndex : Math.min(lastIndex, index + 1),
      Home: 0,
      End: lastIndex,
      Escape: -1,
    }[event.key];
    if (nextIndex === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#legend.ariaLive = nextIndex < 0 ? "off" : "polite";
    this.#selectBucket(startTimesMs[nextIndex] ?? 0);
  }

  /** @param {number} startMs */
  #selectBucket(startMs) {
    if (startMs === this.#selectedMs) return;
    this.#selectedMs = startMs;
    this.#plot?.draw(startMs);
    this.#updateLegend();
  }

  #updateLegend() {
    const bucket = this.#buckets.startTimesMs.indexOf(this.#selectedMs);
    const values = this.#series.map(({ counts }) =>
      bucket < 0 ? sumValues(counts) : counts[bucket],
    );
    const total = sumValues(values);
    const timeSuffix = bucket < 0 ? "" : `, at ${formatTime(this.#selectedMs)}`;
    updateText(this.#caption, `per second${timeSuffix}`);
    const entries = this.#series.map(({ label, detail, color }, index) => {
      const swatch = createElement("span", "swatch");
      swatch.style.background = color;
      const value = values[index];
      const amount =
        bucket < 0
          ? `${formatNumber(value)} total`
          : `${formatNumber(value / this.#buckets.seconds[bucket])}/s`;
      const percentage =
        total > 0 && createElement("span", "muted", ` · ${formatPercent(value / total, 1)}`);
      return createElement(
        "li",
        "",
        swatch,
        createElement("span", "", label, " ", createElement("span", "muted", detail)),
        createElement("span", "align-end", amount, percentage),
      );
    });
    const placeholder = createElement("li", "muted", "None in this time range.");
    updateChildren(this.#legend, entries.length ? entries : [placeholder]);
  }
}
