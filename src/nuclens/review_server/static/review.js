/** The state of the review page, and the actions that change it. */

import { getKey, postRequest } from "./api.js";
import { showGradeList } from "./grade_list.js";

const GRADES = ["good", "maybe", "reject"];
const BUTTON_IDS_BY_KEY = {
  g: "good",
  1: "good",
  m: "maybe",
  2: "maybe",
  r: "reject",
  3: "reject",
  s: "skip",
  u: "undo",
  backspace: "undo",
};
/** A grade that arrives sooner after a nucleus appears is a repeated press, not a reaction to that nucleus. */
const MIN_DISPLAY_TIME_MS = 250;
/** The sessionStorage key of this tab's reviewer and order. A restarted server has another URL fragment. */
const SETTINGS_STORAGE_KEY = `settings${location.hash}`;

const state = {
  reviewer: null,
  order: null,
  nucleusCount: 0,
  grades: null,
  gradesByKey: new Map(),
  queue: [],
  skippedKeys: new Set(),
  /** A nucleus that is displayed before the queue, after Undo or a click in the list. */
  openedNucleus: null,
  /** The nucleus that Skip applies to. It can be graded only if `isDisplayed` is true. */
  currentNucleus: null,
  isDisplayed: false,
  /** This tab's actions, as `{nucleus, isSkip}` or `{nucleus, previousGrade, grade}`. */
  history: [],
  runningTask: null,
  displayTimer: null,
};

function getElement(id) {
  return document.getElementById(id);
}

function getGrade(nucleus) {
  return state.gradesByKey.get(getKey(nucleus))?.grade ?? null;
}

function clearMessage() {
  Object.assign(getElement("message"), { textContent: "", className: "" });
}

/** Append `text` to the message, so that a later error does not hide the result of an earlier step. */
function addMessage(text, isError = false) {
  const element = getElement("message");
  element.textContent = `${element.textContent} ${text}`.trim();
  if (isError) element.className = "error";
}

function updateControls() {
  const isBusy = Boolean(state.runningTask || state.displayTimer);
  document.body.ariaBusy = isBusy;
  for (const grade of GRADES) getElement(grade).disabled = isBusy || !state.isDisplayed;
  getElement("skip").disabled = !state.currentNucleus;
}

/** Run `task` unless another is running. A queued key press would apply to a nucleus that was not displayed. */
function runExclusively(task) {
  if (state.runningTask) return;
  clearMessage();
  state.runningTask = task()
    .catch((error) => addMessage(error.message, true))
    .finally(() => {
      state.runningTask = null;
      updateControls();
    });
  updateControls();
}

/** Request the thumbnails of `nucleus`. A successful request is cached in `nucleus`, for prefetching. */
function fetchThumbnails(nucleus) {
  const { image_id, outline_hash } = nucleus;
  nucleus.thumbnailsPromise ??= postRequest("thumbnails", { image_id, outline_hash }).catch((error) => {
    delete nucleus.thumbnailsPromise;
    throw error;
  });
  return nucleus.thumbnailsPromise;
}

/** Adopt the server's list of the reviewer's grades. An edited grade keeps its position in the list. */
function updateGrades(grades) {
  const entries = new Map(grades.nuclei.map((nucleus) => [getKey(nucleus), nucleus]));
  const retainedEntries = [...state.gradesByKey].filter(([key]) => entries.has(key));
  state.gradesByKey = new Map([...retainedEntries, ...entries]);
  state.grades = grades;
  showProgress();
  showGradeList(state.gradesByKey);
}

function showProgress() {
  const { nuclei, filtered_count, orphaned_count } = state.grades;
  const breakdown = GRADES.map((grade) => `${nuclei.filter((nucleus) => nucleus.grade === grade).length} ${grade}`);
  getElement("progress").textContent =
    `${state.reviewer} has graded ${nuclei.length} of ${state.nucleusCount.toLocaleString("en")} nuclei: ` +
    `${breakdown.join(", ")}. Each grade is saved immediately. About 256 grades are enough to fit a ranker.`;
  const notes = [];
  if (orphaned_count) {
    notes.push(
      `Your grades of outlines that are no longer in this run, as after a new segmentation: ${orphaned_count}. ` +
        "They remain stored, and apply again if the same outlines return.",
    );
  }
  if (filtered_count) notes.push(`Your grades of nuclei that --where excludes here: ${filtered_count}. They still apply.`);
  getElement("other-grades").textContent = notes.join(" ");
}

function fetchQueue(reviewer, order) {
  return postRequest("queue", { reviewer, order, skipped_count: state.skippedKeys.size });
}

function listPendingNuclei() {
  return state.queue.filter((nucleus) => !getGrade(nucleus) && !state.skippedKeys.has(getKey(nucleus)));
}

/** Display the opened nucleus, or else the first of the queue that is neither graded nor skipped. */
async function showCurrentNucleus() {
  state.currentNucleus = null;
  state.isDisplayed = false;
  getElement("retry").hidden = true;
  try {
    if (!listPendingNuclei().length) {
      const response = await fetchQueue(state.reviewer, state.order);
      state.queue = response.nuclei;
      updateGrades(response.grades);
    }
    const [nucleus, followingNucleus] = [state.openedNucleus, ...listPendingNuclei()].filter(Boolean);
    if (!nucleus) {
      const isComplete = state.gradesByKey.size === state.nucleusCount;
      addMessage(isComplete ? "You have graded every nucleus." : "Only skipped nuclei remain. Reload the page to see them.");
      return;
    }
    state.currentNucleus = nucleus;
    await showThumbnails(nucleus);
    // A failed prefetch is repeated, and reported, when its nucleus is displayed.
    if (followingNucleus) fetchThumbnails(followingNucleus).catch(() => {});
  } catch (error) {
    getElement("retry").hidden = false;
    throw new Error(`The next nucleus could not be loaded. ${error.message}`);
  } finally {
    getElement("nucleus").hidden = !state.isDisplayed;
    getElement("actions").hidden = false;
  }
}

async function showThumbnails(nucleus) {
  const thumbnails = await fetchThumbnails(nucleus);
  await Promise.all(
    Object.entries(thumbnails.data_urls).map(([id, dataUrl]) => Object.assign(getElement(id), { src: dataUrl }).decode()),
  );
  delete nucleus.thumbnailsPromise;
  getElement("nucleus-name").textContent = `${thumbnails.label} in ${nucleus.image_id}`;
  getElement("nucleus-grade").textContent = getGrade(nucleus) ? `Your grade: ${getGrade(nucleus)}` : "";
  state.isDisplayed = true;
  clearTimeout(state.displayTimer);
  state.displayTimer = setTimeout(() => {
    state.displayTimer = null;
    updateControls();
  }, MIN_DISPLAY_TIME_MS);
}

/**
 * Store `grade` for `nucleus`, unless its stored grade differs from `expectedGrade`. Null means ungraded.
 * Returns whether the stored grade was `expectedGrade`.
 */
async function replaceGrade(nucleus, expectedGrade, grade) {
  const { image_id, outline_hash } = nucleus;
  const body = { reviewer: state.reviewer, image_id, outline_hash, grade, expected_grade: expectedGrade };
  const response = await postRequest("grade", body).catch((error) => {
    // The response may have been lost after the server stored the grade.
    throw new Error(`The server did not confirm this change, so repeat it. ${error.message}`);
  });
  updateGrades(response.grades);
  // A nucleus whose grade was removed may be missing from the queue, which is therefore requested again.
  if (!getGrade(nucleus)) state.queue = [];
  const storedGrade = response.previous_grade;
  if (storedGrade === expectedGrade) return true;
  const description = storedGrade ? `already has your grade "${storedGrade}"` : "no longer has your grade";
  addMessage(`That nucleus ${description}, from another tab or an earlier request. Nothing was changed.`, storedGrade !== grade);
  return false;
}

async function changeGrade(nucleus, grade) {
  const previousGrade = getGrade(nucleus);
  if (await replaceGrade(nucleus, previousGrade, grade)) {
    if (grade !== previousGrade) state.history.push({ nucleus, previousGrade, grade });
    addMessage(grade ? `The grade "${grade}" was saved.` : "The grade was removed.");
  }
  if (state.openedNucleus && getKey(state.openedNucleus) === getKey(nucleus)) state.openedNucleus = null;
  await showCurrentNucleus();
}

async function openNucleus(nucleus) {
  state.openedNucleus = nucleus;
  await showCurrentNucleus();
  window.scrollTo(0, 0);
}

async function skipNucleus() {
  const nucleus = state.currentNucleus;
  state.openedNucleus = null;
  state.skippedKeys.add(getKey(nucleus));
  state.history.push({ nucleus, isSkip: true });
  addMessage(getGrade(nucleus) ? "Your grade is unchanged." : "The nucleus was skipped.");
  await showCurrentNucleus();
}

async function undoLastAction() {
  if (!state.history.length) {
    addMessage("There is nothing to undo in this tab. Change earlier grades in the list below.");
    return;
  }
  const { nucleus, isSkip, previousGrade, grade } = state.history.at(-1);
  if (isSkip) {
    addMessage("The skipped nucleus is displayed again.");
  } else if (await replaceGrade(nucleus, grade, previousGrade)) {
    addMessage(previousGrade ? `Your grade of this nucleus is "${previousGrade}" again.` : "Your grade of this nucleus was removed.");
  }
  state.history.pop();
  state.skippedKeys.delete(getKey(nucleus));
  await openNucleus(nucleus);
}

function showSettings() {
  getElement("reviewer").value = state.reviewer ?? "";
  getElement("order").value = state.order;
}

/** Restart the queue with `reviewer` and `order`. If that fails, the form shows the settings that still apply. */
async function applySettings(reviewer, order) {
  try {
    const response = await fetchQueue(reviewer, order);
    if (response.reviewer !== state.reviewer) Object.assign(state, { history: [], gradesByKey: new Map() });
    Object.assign(state, { reviewer: response.reviewer, order, queue: response.nuclei, openedNucleus: null });
    state.skippedKeys.clear();
    sessionStorage.setItem(SETTINGS_STORAGE_KEY, JSON.stringify({ reviewer: state.reviewer, order }));
    updateGrades(response.grades);
  } finally {
    showSettings();
  }
  await showCurrentNucleus();
}

/** Apply the form after the running task. If it were dropped, grades would be saved under the previous name. */
async function submitSettings(event) {
  event.preventDefault();
  const reviewer = getElement("reviewer").value;
  const order = getElement("order").value;
  if (!reviewer && !state.reviewer) return;
  document.activeElement.blur();
  while (state.runningTask) await state.runningTask;
  if (reviewer !== state.reviewer || order !== state.order) runExclusively(() => applySettings(reviewer, order));
}

async function initializePage() {
  const session = await postRequest("session");
  const defaults = { reviewer: session.default_reviewer, order: session.default_order };
  const { reviewer, order } = JSON.parse(sessionStorage.getItem(SETTINGS_STORAGE_KEY)) ?? defaults;
  Object.assign(state, { nucleusCount: session.nucleus_count, order });
  getElement("run-name").textContent = session.run_name;
  getElement("reviewers").append(...session.reviewers.map((name) => new Option(name)));
  if (reviewer) {
    await applySettings(reviewer, order);
  } else {
    showSettings();
    addMessage("Enter your name to begin.");
    getElement("reviewer").focus();
  }
}

async function editGradeRow(button) {
  const nucleus = state.gradesByKey.get(button.closest("li").dataset.key);
  if (button.value === "open") await openNucleus(nucleus);
  else await changeGrade(nucleus, button.value === "remove" ? null : button.value);
}

/** Run `task(button)` when a button in the element `id` is clicked, except by the second click of a double click. */
function addClickHandler(id, task) {
  getElement(id).addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button || event.detail > 1) return;
    if (event.detail) button.blur();
    runExclusively(() => task(button));
  });
}

for (const grade of GRADES) addClickHandler(grade, () => changeGrade(state.currentNucleus, grade));
addClickHandler("skip", skipNucleus);
addClickHandler("undo", undoLastAction);
addClickHandler("retry", showCurrentNucleus);
addClickHandler("grade-rows", editGradeRow);
getElement("settings").addEventListener("change", submitSettings);
getElement("settings").addEventListener("submit", submitSettings);
document.addEventListener("keydown", (event) => {
  const buttonId = BUTTON_IDS_BY_KEY[event.key.toLowerCase()];
  const isIgnored = event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.closest("form");
  if (buttonId && !isIgnored && state.reviewer) getElement(buttonId).click();
});
// The URL fragment holds the secret, so a new fragment indicates a restarted server.
window.addEventListener("hashchange", () => location.reload());

runExclusively(initializePage);
