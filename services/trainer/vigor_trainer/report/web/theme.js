// Light or dark: the system's choice, until the reader makes another.

const SYSTEM_IS_DARK = matchMedia("(prefers-color-scheme: dark)");
const COLOURS = 8;

const colourOf = (index) => `--series-${index % COLOURS}`;
const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function themeButton() {
  const isDark = () => (view.theme ? view.theme === "dark" : SYSTEM_IS_DARK.matches);
  const button = el("button", { onclick: () => setView({ theme: isDark() ? "light" : "dark" }) });
  const apply = () => {
    document.documentElement.classList.toggle("dark", isDark());
    button.textContent = isDark() ? "Light" : "Dark";
  };
  SYSTEM_IS_DARK.addEventListener("change", () => setView({ theme: view.theme }));
  onView(["theme"], apply);
  apply();
  return button;
}
