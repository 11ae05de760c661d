// A table whose rows become stacked blocks on a narrow screen.

import { html } from "../lib/html.js";

/**
 * @param {object} props
 * @param {{heading: string, renderCell: (row: any) => any, isNumeric?: boolean}[]} props.columns
 * @param {any[]} props.rows
 * @param {(row: any, index: number) => any} props.getKey A row's identity across updates.
 */
export function Table({ columns, rows, getKey }) {
  const getClass = (column) => (column.isNumeric ? "numeric" : undefined);
  const renderCells = (row) =>
    columns.map(
      (column) =>
        html`<td class=${getClass(column)} data-heading=${column.heading}>${column.renderCell(row)}</td>`,
    );
  return html`
    <table>
      <thead>
        <tr>
          ${columns.map((column) => html`<th scope="col" class=${getClass(column)}>${column.heading}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${rows.map((row, index) => html`<tr key=${getKey(row, index)}>${renderCells(row)}</tr>`)}
      </tbody>
    </table>
  `;
}
