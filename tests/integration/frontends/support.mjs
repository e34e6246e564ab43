// Run as `node SCRIPT URL PACKAGE`, in the directory where the package is installed.
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

export const [url, packageName] = process.argv.slice(2);
const entry = createRequire(`${process.cwd()}/`).resolve(packageName);
export const library = await import(pathToFileURL(entry));

// The clients only warn of much that they do not like, so a warning fails the run.
console.warn = (...words) => {
  console.log("warning:", ...words);
  process.exitCode = 1;
};

export const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
export const newId = () => crypto.randomUUID();
export const openGate = (prompt) => fetch(`${url}/gate?${new URLSearchParams({ prompt })}`);
export const post = (path, body, type = "application/json") =>
  fetch(url + path, { method: "POST", headers: { "content-type": type }, body: JSON.stringify(body) });

export async function until(condition) {
  const deadline = Date.now() + 30_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`still false: ${condition}`);
    await sleep(10);
  }
}
