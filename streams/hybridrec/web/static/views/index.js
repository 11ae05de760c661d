// Every view, by its name in the URL fragment. A view's component takes `overview` and `parameters`.

import { ExperimentsView } from "./experiments.js";
import { InsightsView } from "./insights.js";
import { LookupView } from "./lookup.js";
import { ModelsView } from "./models.js";
import { OverviewView } from "./overview.js";
import { PreviewView } from "./preview.js";
import { QualityView } from "./quality.js";

export const DEFAULT_VIEW_NAME = "overview";
export const VIEWS = {
  overview: { title: "Overview", component: OverviewView, iconPath: "M2 10h3l3-6 4 12 3-6h3" },
  quality: { title: "Quality", component: QualityView, iconPath: "M3 3v14h14M7 12l3-4 3 2 4-5" },
  models: {
    title: "Models",
    component: ModelsView,
    iconPath: "M10 3l7 4-7 4-7-4zM3 10.5l7 4 7-4M3 14l7 4 7-4",
  },
  insights: { title: "Insights", component: InsightsView, iconPath: "M4 17v-6M10 17V3M16 17V7" },
  lookup: {
    title: "Look up",
    component: LookupView,
    iconPath: "M14 9A5 5 0 1 1 4 9a5 5 0 0 1 10 0M13 13l4 4",
  },
  preview: {
    title: "Preview",
    component: PreviewView,
    iconPath: "M2 10c4-7 12-7 16 0-4 7-12 7-16 0M12 10a2 2 0 1 1-4 0 2 2 0 0 1 4 0",
  },
  experiments: {
    title: "Experiments",
    component: ExperimentsView,
    iconPath: "M7 3h6M8 3v5l-4 8v1h12v-1l-4-8V3M6 12h8",
  },
};
