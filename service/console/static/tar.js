const BLOCK = 512;
const encoder = new TextEncoder();

/** A tar archive of `files`. A Blob only refers to them, so gigabytes of photos take no memory. */
export function tarOf(files) {
  const members = files.flatMap((file, index) => [
    header(memberName(file, index), file.size),
    file,
    new Uint8Array((BLOCK - (file.size % BLOCK)) % BLOCK),
  ]);
  return new Blob([...members, new Uint8Array(2 * BLOCK)]);
}

// A header has 100 bytes for the name. The index keeps apart names that are cut to the same text.
function memberName(file, index) {
  const letters = [...file.name];
  while (encoder.encode(letters.join("")).length > 90) letters.shift();
  return `${index}/${letters.join("")}`;
}

function header(name, size) {
  const block = new Uint8Array(BLOCK);
  const write = (at, text) => block.set(encoder.encode(text), at);
  const octal = (value, digits) => value.toString(8).padStart(digits, "0");
  write(0, name);
  write(100, octal(0o644, 7));
  write(124, octal(size, 11));
  write(148, " ".repeat(8)); // The checksum counts its own field as spaces.
  write(156, "0");
  write(257, "ustar\x0000");
  write(148, `${octal(block.reduce((sum, byte) => sum + byte, 0), 6)}\0`);
  return block;
}
