//! Presents results, on the terminal and in the documentation.

mod format;
mod pages;
mod plot;
mod tables;
mod terminal;

pub use pages::publish;
pub use terminal::run;
