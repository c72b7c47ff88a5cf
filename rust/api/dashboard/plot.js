// Draws stacked bars of request rates on a canvas, with a time axis and a rate axis.

import { sumValues } from "./format.js";

/**
 * @typedef {object} Series
 * @property {string} label
 * @property {string} detail
 * @property {string} color
 * @property {number[]} counts Requests in each bucket.
 */

/**
 * @typedef {object} Buckets
 * @property {number[]} startTimesMs
 * @property {number[]} seconds The elapsed time of each bucket. The last one may be incomplete.
 * @property {number} bucketMs
 * @property {number} fromMs The start of the time axis, which may precede the first bucket.
 */

/** Keeps a few failures among many requests visible. */
const BAR_PIXELS_MIN = 2;
const AXIS_COLOR = "#8793a3";
const GRID_COLOR = `${AXIS_COLOR}40`;
const SELECTION_COLOR = `${AXIS_COLOR}66`;
const PLOT_MARGIN = { left: 38, right: 5, bottom: 20 };
const LABEL_GAP_PIXELS = 5;
const RATE_TICK_PIXELS_MIN = 30;
const TIME_TICK_PIXELS_MIN = 75;
const TIME_TICK_INTERVALS_MS = [1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60_000);
/** The top of the rate axis, as a multiple of the peak rate. */
const RATE_HEADROOM = 1.12;
const RATE_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 });
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "short" });

/** The layout of one data set at the canvas's current size. Coordinates are in CSS pixels. */
export class Plot {
  #canvas;
  #context;
  #buckets;
  #series;
  /** The rates in each bucket, in the order of the series. */
  #rates;
  #maxRate;
  #rangeMs;
  #width;
  #height;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {Buckets} buckets
   * @param {Series[]} series From the bottom of the stack to the top.
   */
  constructor(canvas, buckets, series) {
    const { startTimesMs, seconds, bucketMs, fromMs } = buckets;
    this.#canvas = canvas;
    this.#context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    this.#buckets = buckets;
    this.#series = series;
    this.#rates = startTimesMs.map((_, bucket) =>
      series.map(({ counts }) => counts[bucket] / seconds[bucket]),
    );
    this.#maxRate = Math.max(1, ...this.#rates.map(sumValues)) * RATE_HEADROOM;
    this.#rangeMs = (startTimesMs.at(-1) ?? fromMs) + bucketMs - fromMs;
    this.#width = canvas.clientWidth - PLOT_MARGIN.left - PLOT_MARGIN.right;
    this.#height = canvas.clientHeight - PLOT_MARGIN.bottom;
  }

  /**
   * Returns the start time of the last bucket that begins at or before `x`, or 0 if there is none.
   * @param {number} x
   */
  findBucketStart(x) {
    return this.#buckets.startTimesMs.findLast((startMs) => this.#toX(startMs) <= x) ?? 0;
  }

  /** @param {number} selectedMs The start time of the bucket to highlight, or 0 for none. */
  draw(selectedMs) {
    if (this.#width <= 0 || this.#height <= 0 || !this.#rangeMs) return;
    const [canvas, context] = [this.#canvas, this.#context];
    // Setting the size also clears the canvas and resets the context.
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);

    const { color, fontSize, fontFamily } = getComputedStyle(canvas);
    context.font = `${fontSize} ${fontFamily}`;
    this.#drawRateAxis(color);
    this.#drawTimeAxis(color);
    if (this.#buckets.startTimesMs.includes(selectedMs)) {
      this.#fillColumn(selectedMs, 0, SELECTION_COLOR, 1);
    }
    this.#drawBars();
  }

  /** @param {number} timeMs */
  #toX(timeMs) {
    return PLOT_MARGIN.left + ((timeMs - this.#buckets.fromMs) / this.#rangeMs) * this.#width;
  }

  /** @param {number} rate */
  #toY(rate) {
    return this.#height * (1 - rate / this.#maxRate);
  }

  /** @param {string} labelColor */
  #drawRateAxis(labelColor) {
    const context = this.#context;
    const interval = roundUpTickInterval((this.#maxRate * RATE_TICK_PIXELS_MIN) / this.#height);
    context.textAlign = "right";
    context.textBaseline = "middle";
    // A label at the top edge would be clipped.
    for (let rate = 0; this.#toY(rate) > LABEL_GAP_PIXELS; rate += interval) {
      const y = Math.round(this.#toY(rate));
      context.fillStyle = rate ? GRID_COLOR : AXIS_COLOR;
      context.fillRect(PLOT_MARGIN.left, y, this.#width, 1);
      context.fillStyle = labelColor;
      context.fillText(RATE_FORMAT.format(rate), PLOT_MARGIN.left - LABEL_GAP_PIXELS, y);
    }
    context.fillStyle = AXIS_COLOR;
    context.fillRect(PLOT_MARGIN.left - 1, 0, 1, this.#height + 1);
  }

  /** @param {string} labelColor */
  #drawTimeAxis(labelColor) {
    const context = this.#context;
    const { fromMs } = this.#buckets;
    const minimumMs = (this.#rangeMs * TIME_TICK_PIXELS_MIN) / this.#width;
    const intervalMs = TIME_TICK_INTERVALS_MS.find((ms) => ms >= minimumMs) ?? 3_600_000;
    // Ticks are at multiples of the interval in local time.
    const zoneOffsetMs = new Date(fromMs).getTimezoneOffset() * 60_000;
    const firstMs = Math.ceil((fromMs - zoneOffsetMs) / intervalMs) * intervalMs + zoneOffsetMs;
    context.fillStyle = labelColor;
    context.textAlign = "center";
    context.textBaseline = "top";
    for (let timeMs = firstMs; timeMs <= fromMs + this.#rangeMs; timeMs += intervalMs) {
      const label = TIME_FORMAT.format(timeMs);
      const maxX = this.#canvas.clientWidth - context.measureText(label).width / 2;
      context.fillText(label, Math.min(this.#toX(timeMs), maxX), this.#height + LABEL_GAP_PIXELS);
    }
  }

  /** Each series is filled down to the axis, and the series below it are then drawn over it. */
  #drawBars() {
    this.#buckets.startTimesMs.forEach((startMs, bucket) => {
      const rates = this.#rates[bucket];
      for (let index = rates.length - 1; index >= 0; index--) {
        if (!rates[index]) continue;
        const bottom = this.#toY(sumValues(rates.slice(0, index)));
        const height = Math.max(BAR_PIXELS_MIN, this.#height - this.#toY(rates[index]));
        this.#fillColumn(startMs, bottom - height, this.#series[index].color);
      }
    });
  }

  /**
   * Fills a bucket from `top` down to the axis. The edges are rounded to avoid antialiasing seams.
   * @param {number} startMs
   * @param {number} top
   * @param {string} color
   * @param {number} padding Extra pixels on each side.
   */
  #fillColumn(startMs, top, color, padding = 0) {
    const left = Math.round(this.#toX(startMs));
    const span = Math.max(1, Math.round(this.#toX(startMs + this.#buckets.bucketMs)) - left);
    const width = span > 5 ? span - 1 : span;
    this.#context.fillStyle = color;
    this.#context.fillRect(left - padding, top, width + 2 * padding, this.#height - top);
  }
}

/**
 * Returns the smallest value of at least `minimum` that is 1, 2 or 5 times a power of ten.
 * @param {number} minimum
 */
function roundUpTickInterval(minimum) {
  const magnitude = 10 ** Math.floor(Math.log10(minimum));
  return magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= minimum) ?? 10);
}
