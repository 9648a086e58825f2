// Calling the router.

let token = "";

const queryFor = (model) => (model ? `?${new URLSearchParams({ model })}` : "");

// A JavaScript number would round a 64-bit id, so long integers are read as strings.
function parseExactly(text) {
  const stringOrNumber = /"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g;
  return JSON.parse(text.replace(stringOrNumber, (t) => (/^-?\d{16,}$/.test(t) ? `"${t}"` : t)));
}

async function call(path, body) {
  let response, text, answer;
  try {
    response = await fetch(path, {
      method: body === undefined ? "GET" : "POST",
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(body === undefined ? 5000 : 60000),
      body,
    });
    text = await response.text();
  } catch (error) {
    throw new Error(`the router did not answer: ${error.message}`);
  }
  if (response.status === 401) $("sign-in").hidden = false;
  try {
    answer = parseExactly(text);
  } catch {
    throw new Error(`the router did not answer: HTTP ${response.status} came, with no JSON, as from a proxy`);
  }
  if (response.ok) return answer;
  const id = response.headers.get("X-Request-Id");
  throw new Error((answer.error ?? `HTTP ${response.status}`) + (id ? ` (request ${id})` : ""));
}
