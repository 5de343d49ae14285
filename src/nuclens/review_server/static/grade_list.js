/** The editable list of the reviewer's grades. */

import { getKey } from "./api.js";

const INITIAL_ROW_COUNT = 60;

const rowContainer = document.getElementById("grade-rows");
const showAllButton = document.getElementById("show-all");
let maxRowCount = INITIAL_ROW_COUNT;

/** Display the values of the Map `gradesByKey`, last first. Existing rows are reused, so they keep the focus. */
export function showGradeList(gradesByKey) {
  const nuclei = [...gradesByKey.values()].slice(-maxRowCount).reverse();
  const rowsByKey = new Map([...rowContainer.children].map((row) => [row.dataset.key, row]));
  const displayedKeys = new Set(nuclei.map(getKey));
  for (const [key, row] of rowsByKey) {
    if (!displayedKeys.has(key)) row.remove();
  }
  for (const [index, nucleus] of nuclei.entries()) {
    const row = rowsByKey.get(getKey(nucleus)) ?? createRow(nucleus);
    for (const button of row.querySelectorAll("[value=good], [value=maybe], [value=reject]")) {
      button.ariaPressed = button.value === nucleus.grade;
    }
    if (rowContainer.children[index] !== row) rowContainer.insertBefore(row, rowContainer.children[index] ?? null);
  }
  document.getElementById("grade-list").hidden = !nuclei.length;
  showAllButton.hidden = nuclei.length === gradesByKey.size;
  showAllButton.onclick = () => {
    maxRowCount = Infinity;
    showGradeList(gradesByKey);
  };
}

function createRow(nucleus) {
  const row = document.getElementById("grade-row").content.firstElementChild.cloneNode(true);
  row.dataset.key = getKey(nucleus);
  row.querySelector(".name").textContent = `${nucleus.label} in ${nucleus.image_id}`;
  return row;
}
