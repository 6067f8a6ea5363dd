// Paths of a job's files, whose names need not be UTF-8.

/**
 * Percent-encodes a path as bytes, which is its form in addresses and requests. In the driver's
 * JSON, a byte that is not UTF-8 is a lone surrogate between U+DC80 and U+DCFF.
 */
export function quoted(path) {
  const quote = (character) =>
    /[\udc80-\udcff]/u.test(character)
      ? `%${(character.charCodeAt(0) - 0xdc00).toString(16).toUpperCase()}`
      : encodeURIComponent(character);
  return path.replace(/[^\w./-]/gu, quote);
}

export function readable(path) {
  return path.toWellFormed();
}

export function nameOf(path) {
  return readable(path.slice(path.lastIndexOf("/") + 1));
}
