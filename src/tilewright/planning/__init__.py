"""From a problem and a device to a plan. Nothing here touches a GPU."""
