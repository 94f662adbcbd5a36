// Formatting numbers, sizes and times in the way that the command line does.

const UNPRINTABLE = /[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const INTEGER_FORMAT = new Intl.NumberFormat("en-US");
const DOLLARS = { style: "currency", currency: "USD" };
const DOLLAR_FORMAT = new Intl.NumberFormat("en-US", DOLLARS);
const PART_OF_A_CENT_FORMAT = new Intl.NumberFormat("en-US", { ...DOLLARS, maximumSignificantDigits: 2 });

/** Spells out the characters that would hide or reorder the text around them. */
function printable(text) {
  return text.replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** Quotes a word for a shell, as `$'...'` if it has characters that cannot be printed. */
function shellQuote(text) {
  if (/^[\w@%+=:,./-]+$/.test(text)) return text;
  if (printable(text) === text) return `'${text.replaceAll("'", "'\\''")}'`;
  return `$'${printable(text.replace(/['\\]/g, "\\$&"))}'`;
}

const formatCount = (count) => INTEGER_FORMAT.format(count);
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatMoney = (amount) => (amount && amount < 0.01 ? PART_OF_A_CENT_FORMAT : DOLLAR_FORMAT).format(amount);
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
/** Joins the parts that are not empty. */
const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");

/** Writes a share as a percentage, without rounding a few to none or nearly all to all. */
function formatPercent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  if (share > 0 && share < 1) return "<1%";
  return share > 99 && share < 99.9999 ? ">99%" : `${Math.round(share)}%`;
}

/** Writes bytes in binary units, such as "1.5G". */
function formatSize(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** power;
  return +amount.toFixed(amount < 100 ? 1 : 0) + "BKMGTP"[power];
}

/** Writes seconds in the two largest units, such as "1h30m". */
function formatDuration(seconds) {
  if (seconds < 10) return `${+seconds.toFixed(seconds < 1 ? 2 : 1)}s`;
  const whole = Math.round(seconds);
  for (const [large, largeName, small, smallName] of [
    [86400, "d", 3600, "h"],
    [3600, "h", 60, "m"],
    [60, "m", 1, "s"],
  ]) {
    const rest = Math.floor((whole % large) / small);
    if (whole >= large) return formatCount(Math.floor(whole / large)) + largeName + (rest ? rest + smallName : "");
  }
  return `${whole}s`;
}

/** Returns a function that writes a Unix time in the browser's time zone. */
function localTimeFormatter(options) {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (epoch) => format.format(epoch * 1000);
}

const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit" };
const formatTime = {
  day: localTimeFormatter(DAY),
  minute: localTimeFormatter(MINUTE),
  second: localTimeFormatter({ ...MINUTE, second: "2-digit" }),
  fraction: localTimeFormatter({ minute: "2-digit", second: "2-digit", fractionalSecondDigits: 2 }),
  moment: localTimeFormatter({ ...DAY, ...MINUTE, second: "2-digit" }),
  full: localTimeFormatter({ ...DAY, ...MINUTE, year: "numeric", timeZoneName: "short" }),
};
