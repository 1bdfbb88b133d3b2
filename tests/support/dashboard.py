"""Finding the dashboard, and reading its pages."""

import http.client
from urllib.parse import urlsplit

# The lowest contrast between any text and the colour behind it, by WCAG's formula.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const light = (colour) => {
    const [r, g, b] = channels(colour).map(linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const written = [...document.querySelectorAll("body *")].filter((node) => node.textContent);
  return Math.min(...written.map((node) => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def address(daemon) -> str:
    return daemon.cli("dashboard").out.strip()


def fetch(url, method="GET", **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request(method, url.removeprefix(f"http://{parts.netloc}"), headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()
