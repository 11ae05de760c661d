// The template tag of every component. An interpolated value is always text, never markup.

import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);
